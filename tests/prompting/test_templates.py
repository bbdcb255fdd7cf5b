"""Every real template gets every awkward conversation, and shows all of it."""

import re

import pytest

from infermux.core.errors import InvalidRequest
from infermux.core.request import Tool
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.lookup import detect_syntax
from infermux.prompting.prompt import SEAM
from tests.prompting.support import READ, calling, conversation, render, result, say, templates

pytestmark = pytest.mark.downloads

FAMILY_OF = {
    "gemma4": "google-gemma-4",
    "hermes": r"Bielik|MiMo|NousResearch|Qwen-Q|Reka|ibm-granite-granite-4",
    "qwen-xml": r"LFM3|NVIDIA-Nemotron-3|Qwen3-Coder|Qwen3\.5|StepFun",
    "llama3": r"meta-llama|meetkai-functionary-medium-v3\.1",
    "mistral": "Mistral|mistralai|unsloth-mistral",
    "gpt-oss": "openai-gpt-oss|llm-jp",
    "deepseek": "deepseek|llama-cpp-deepseek",
    "glm": "GLM|Spark|inclusionai|poolside",
    "kimi": "Kimi|moonshotai",
    "lfm2": "LFM2",
    "granite3": "ibm-granite-granite-3",
    "apriel": "(unsloth-)?Apriel",
    "muse": "muse",
    "inkling": "thinkingmachines",
    "minimax-m3": "MiniMax-M3",
}
# These are for speech or translation, or need variables of their own, and refuse any plain chat.
NOT_CHAT = re.compile(r"-tts$|translategemma|firefunction")
CHAT = [name for name in templates() if not NOT_CHAT.search(name)]
WORD = re.compile(rf"W{SEAM}?\d+W")


def system(n):
    return say("system", f"W{n}W")


def user(n):
    return say("user", f"W{SEAM}{n}W")


def assistant(n):
    return say("assistant", f"W{n}W")


def call(n):
    return f"toolu_{n}_" + "x" * 40, "read", {"path": f"W{SEAM}{n}W"}


def answer(to, n):
    return result(call(to)[0], f"W{SEAM}{n}W")


AWKWARD = {
    "system": [system(1), user(2), assistant(3), user(4)],
    "developer": [say("developer", "W1W"), system(2), user(3)],
    "late system": [system(1), user(2), system(3), assistant(4), system(5), user(6), system(7)],
    "only system": [system(1)],
    "two users": [user(1), user(2), assistant(3), assistant(4), user(5)],
    "assistant first": [system(1), assistant(2), user(3)],
    "call first": [calling(call(1)), answer(1, 2)],
    "null content": [user(1), calling(call(2), content=None), answer(2, 3)],
    "empty turns": [user(1), calling(), user(2), calling(content="W3W"), user(4)],
    "text with a call": [
        *(system(1), user(2), calling(call(4), content="W3W"), answer(4, 5)),
        *(assistant(6), calling(call(7)), answer(7, 8), assistant(9), user(10)),
    ],
    "user after tool": [user(1), calling(call(2)), answer(2, 3), user(4)],
    "system after tool": [user(1), calling(call(2)), answer(2, 3), system(4)],
    "no result": [user(1), calling(call(2)), user(3)],
    "no call": [user(1), answer(9, 2), assistant(3), answer(9, 4)],
    "string arguments": [user(1), calling(("a", "read", '{"path": "W2W"}')), result("a", "W3W")],
    "invalid arguments": [user(1), calling(("a", "read", '{"path": W2W')), result("a", "W3W")],
}
SCHEMAS = Tool(
    "awkward",
    "",
    {
        "$defs": {"node": {"properties": {"next": {"$ref": "#/$defs/node"}}}},
        "properties": {
            "description": {"type": "string", "description": "W1W"},
            "type": {"type": ["string", "null"], "description": "W2W"},
            "union": {"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["W3W"]}]},
            "level": {"type": "integer", "enum": [1, 2], "default": 1},
            "list": {"type": "array"},
            "pair": {"type": "array", "items": [{"type": "string"}, {"type": "null"}]},
            "map": {"type": "object", "additionalProperties": {"type": ["integer", "string"]}},
            "tree": {"$ref": "#/$defs/node"},
            "anything": True,
            "untyped": {},
        },
    },
)


def words(value):
    return WORD.findall(value if isinstance(value, str) else "".join(map(words_of, value)))


def words_of(message):
    calls = [item["function"]["arguments"] for item in message.get("tool_calls", ())]
    texts = [one if isinstance(one, str) else one["path"] for one in calls]
    return " ".join([message["content"] or "", *texts])


def test_detection():
    assert len(templates()) > 80
    for name, source in templates().items():
        expected = [family for family, names in FAMILY_OF.items() if re.match(names, name)]
        assert [getattr(detect_syntax(source), "name", None)] == (expected or [None]), name


def test_a_template_that_takes_no_chat_says_why():
    with pytest.raises(InvalidRequest, match=r"chat template refused.*content"):
        render("google-translategemma-4b-it", [user(1)])


@pytest.mark.parametrize("template", CHAT)
def test_awkward_conversations_show_each_text_once_and_in_order(template):
    for label, messages in AWKWARD.items():
        for tools in ((), (READ,)):
            prompt = render(template, messages, tools)
            assert words(prompt) == words(messages), label
            assert not re.search("[\ud800-\udffe]", prompt), label
            assert prompt == render(template, messages, tools), label
            assert not OutputParser(conversation(template).syntax, tools, prompt).in_call, label


@pytest.mark.parametrize("template", CHAT)
def test_parallel_calls_stay_paired_with_their_results(template):
    prompt = render(template, [user(1), calling(call(2), call(3)), answer(3, 4), answer(2, 5)])
    order = [int(word.strip("W" + SEAM)) for word in words(prompt)]
    assert order in ([1, 3, 2, 4, 5], [1, 3, 4, 2, 5])


@pytest.mark.parametrize("template", CHAT)
def test_awkward_schemas_are_declared(template):
    prompt = render(template, [say("user", "Hi")], [SCHEMAS, Tool("bare")])
    assert set(words(prompt)) == {"W1W", "W2W", "W3W"}
    assert "bare" in prompt


@pytest.mark.parametrize("template", CHAT)
def test_one_turn_longer_keeps_the_prefix(template):
    steps = [
        [system(1), user(2)],
        [calling(call(4), content="W3W"), answer(4, 5)],
        [calling(call(6), call(7)), answer(6, 8), answer(7, 9)],
        [assistant(10), user(11)],
        [system(12)],
        [assistant(13), user(11)],
    ]
    messages, before = [], ""
    for step in steps:
        messages += step
        prompt = render(template, messages, thinking=False)
        # Once the user speaks, some templates remove the thoughts of the turn before.
        seen = without_thoughts if step[-1]["role"] == "user" else str
        assert seen(prompt).startswith(seen(before))
        before = prompt[: prompt.rindex(words(step)[-1])]


def without_thoughts(text):
    return re.sub(r"</?think[^>]*>|\s", "", text)
