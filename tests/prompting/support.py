import functools
import itertools
import json

from infermux.core.events import ReasoningDelta, TextDelta, ToolCall
from infermux.core.request import Tool, tool_definition
from infermux.prompting.conversation import Conversation
from infermux.prompting.parsing import OutputParser
from infermux.registry import Plugins
from infermux.sdk import Vocabulary
from tests import assets

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
PROPERTIES = {
    "path": {"type": "string", "description": "A file."},
    "count": {"type": "integer"},
}
READ = Tool("read", "Reads a file.", {"type": "object", "properties": PROPERTIES})

GEMMA = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
QWEN3 = "Qwen-Qwen3-0.6B"


class ByteTokenizer:
    """Each byte is a token."""

    vocabulary = Vocabulary(
        size=256,
        control=frozenset(),
        added=frozenset(),
        bos=None,
        eos=None,
        add_bos=False,
        ends=frozenset(),
    )

    def encode(self, text):
        return list(text.encode())

    def piece(self, token):
        return bytes([token])


@functools.cache
def templates():
    folder = assets.llama_cpp_source() / "models/templates"
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


@functools.cache
def conversation(name):
    return Conversation(templates()[name])


def render(template, messages, tools=(READ,), thinking=None, effort=None, **variables):
    renderer = conversation(template) if isinstance(template, str) else template
    definitions = [tool_definition(tool) for tool in tools]
    return renderer.render(messages, definitions, VARIABLES | variables, thinking, effort)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls, content="", **fields):
    """An assistant's message, from (id, name, arguments) triples."""
    items = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        for key, name, arguments in calls
    ]
    return say("assistant", content, tool_calls=items, **fields)


def result(key, content):
    return say("tool", content, tool_call_id=key, name="read")


def fold(events):
    """Events as plain values, with adjacent deltas joined."""
    folded = []
    for kind, group in itertools.groupby(events, type):
        if kind is ToolCall:
            folded += [(call.name, json.loads(call.arguments)) for call in group]
        else:
            label = {TextDelta: "text", ReasoningDelta: "reasoning"}[kind]
            pieces = [delta.text for delta in group]
            assert all(pieces)
            folded.append({label: "".join(pieces)})
    return folded


def parse(family, pieces, tools=(READ,), prompt="", truncated=False):
    parser = OutputParser(family, tools, prompt)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return fold(events + parser.finish(truncated))


def parsed(family, text, **options):
    """The result, which must be the same whole and one character at a time."""
    whole = parse(family, [text], **options)
    assert parse(family, text, **options) == whole
    return whole


def calls_in(folded):
    return [item for item in folded if isinstance(item, tuple)]


SYNTAXES = [syntax.name for syntax in Plugins(installed=False).tool_syntaxes]
