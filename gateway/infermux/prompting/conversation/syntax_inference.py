"""Infers a tool syntax from the way that a template renders calls, reasoning and answers.

Every text in a probe begins with "qz", so that it can be found in the rendered prompt.
"""

import contextlib
import json
import re
from typing import Any

from infermux.core.prefixes import common_prefix
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.renderer import TemplateRenderer
from infermux.prompting.parsing.frames import (
    PIECE,
    CallBody,
    CallFrame,
    EnvelopeBody,
    NamedBody,
    tagged_arguments,
)
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.tool_syntaxes.framed import FramedSyntax

_TAG = re.compile(r'<[^<>\s="]+>')
_ARGUMENTS = {"qzkey1": "qzvalue1", "qzkey2": "qzvalue2"}
_NAMES = ("qzname1", "qzname2")
_SCHEMA = {"properties": {key: {"type": "string", "description": "A key."} for key in _ARGUMENTS}}
_TOOLS = [{"function": {"name": name, "parameters": _SCHEMA}} for name in _NAMES]


def infer_syntax(source: str) -> type[ToolSyntax] | None:
    """Infer the syntax. Return None if the template writes no calls, or marks them with no tag."""
    renderer = TemplateRenderer(source, ToolSyntax())
    for as_text in (False, True):
        with contextlib.suppress(ValueError, IndexError):
            return _SyntaxProber(renderer, as_text).syntax("<![CDATA[" in source)
    return None


class _SyntaxProber:
    """Renders probes. Raises ValueError or IndexError if the output fits no known pattern."""

    def __init__(self, renderer: TemplateRenderer, as_text: bool) -> None:
        self._renderer = renderer
        self._caps = TemplateCapabilities(needs_arguments_as_text=as_text, needs_reasoning=True)

    def _render_reply(self, *names: str, key: str = "reasoning_content", **message: Any) -> str:
        """Render a reply that calls the tools `names`, and return what follows the user's text."""
        calls = [{"id": n, "function": {"name": n, "arguments": _ARGUMENTS}} for n in names]
        messages = [
            {"role": "user", "content": "qzuser"},
            {"role": "assistant", "tool_calls": calls, **message},
        ]
        caps = self._caps._replace(reasoning_key=key)
        text = self._renderer.render_probe(caps, messages, _TOOLS, add_generation_prompt=False)
        return text.partition("qzuser")[2]

    def syntax(self, cdata: bool) -> type[ToolSyntax]:
        before_answer, after_answer = self._render_reply(content="qzanswer").split("qzanswer")
        thoughts, thought_end = self._thoughts()
        one_call = self._render_reply(_NAMES[0])
        before, body, after = _split_at_call(one_call, _NAMES[0], cdata)

        def after_thought(markup: str) -> str:
            return markup.rpartition(thought_end.strip())[2]

        shared = _common_start(before, before_answer)
        first = after_thought(before[shared:]).lstrip()
        answer_start = after_thought(before_answer[shared:])
        if not answer_start.strip() or any(opener in answer_start for opener in thoughts):
            answer_start = ""
        ending = after[: len(after) - _common_end(after, after_answer)]
        ends = _TAG.findall(after_answer + after[len(ending) :]) or after_answer.split()[:1]
        ends = list(dict.fromkeys(ends))
        frame = self._frame(first, body, ending, cdata)
        markup = " ".join([frame.first, frame.close, frame.more, frame.last])
        noise = re.findall(rf"{_TAG.pattern}\w*", thought_end.strip() + answer_start)
        fields = {
            "name": "learnt",
            "frame": frame,
            "thoughts": thoughts,
            "thought_end": thought_end,
            "answer_start": answer_start,
            "openers": (_opener(first, ends),),
            "noise": tuple(marker for marker in noise if marker not in (*thoughts.values(), *ends)),
            "inner": tuple(_TAG.findall(markup + one_call[len(before) :])),
            "ends": tuple(end for end in ends if end not in thoughts and end not in frame.last),
        }
        return type("Learnt", (FramedSyntax,), fields)

    def _thoughts(self) -> tuple[dict[str, str], str]:
        """Return the values of `ToolSyntax.thoughts` and `ToolSyntax.thought_end`."""
        for key in ("reasoning_content", "reasoning", "thinking"):
            text = self._render_reply(_NAMES[0], key=key, reasoning_content="qzthought")
            before, found, after = text.partition("qzthought")
            if found and (closer := _TAG.search(after)):
                end = after[: closer.end()]
                # Some templates then begin a new message, with the same header as the reasoning's.
                again = re.match(rf"{_TAG.pattern}\w+|\s*", after[closer.end() :])
                end += again[0] if again and again[0].strip() in before else ""
                return {_TAG.findall(before)[-1]: closer[0]}, end
        return dict(ToolSyntax.thoughts), ToolSyntax.thought_end

    def _frame(self, first: str, body: CallBody, ending: str, cdata: bool) -> CallFrame:
        both = self._render_reply(*_NAMES)
        if _NAMES[1] not in both:
            return CallFrame(first, body, ending)
        between = _split_at_call(_split_at_call(both, _NAMES[0], cdata)[2], _NAMES[1], cdata)[0]
        if "".join(between.split()) == "".join((ending + first).split()):
            return CallFrame(first, body, ending)
        shared = _common_start(between, ending)
        return CallFrame(first, body, ending[:shared], between[shared:] or " ", ending[shared:])


def _split_at_call(text: str, name: str, cdata: bool) -> tuple[str, CallBody, str]:
    """Return the text before the call to `name`, the form of that call, and the text after it."""
    at = text.index(name)
    end = at + len(name)
    start, value, stop = _object_around(text, at)
    if value:
        arguments = text.rindex("{", 0, text.index("qzkey1", at))
        by_value = {json.dumps(member): key for key, member in value.items()}
        keys = by_value.get(json.dumps(name), ""), by_value.get(json.dumps(_ARGUMENTS), "")
        if not (all(keys) or value == {name: _ARGUMENTS}):
            raise ValueError
        envelope = EnvelopeBody(keys if all(keys) else None, text[start:at], text[end:arguments])
        return text[:start], envelope, text[stop:]
    start, value, stop = _object_around(text, text.index("qzkey1", end))
    if value == _ARGUMENTS:
        return text[:at], NamedBody(text[end:start]), text[stop:]
    to_key, to_value, to_next, _, rest = re.split(r"qz(?:key|value)\d", text[end:], maxsplit=4)
    if to_key.strip() == "(":
        return text[:at], NamedBody("(", keywords=True), rest.split(")", 1)[1]
    opens = _common_end(to_key, to_next)
    closer = to_next[: len(to_next) - opens]
    if not (opens and _TAG.fullmatch(closer.strip()) and "qz" not in closer):
        raise ValueError
    padded = to_value.endswith("\n") and closer.startswith("\n")
    tagged = tagged_arguments(
        to_next[-opens:], to_value, closer.strip(), padded=padded, cdata=cdata
    )
    return text[:at], NamedBody(to_key[:-opens], tagged), rest.split(closer.strip(), 1)[1]


def _object_around(text: str, at: int) -> tuple[int, dict[str, Any], int]:
    """Return the start, value and end of the JSON object around `at`, or an empty value."""
    start = text.rfind("{", 0, at)
    with contextlib.suppress(ValueError):
        value, stop = json.JSONDecoder().raw_decode(text, max(start, 0))
        if start >= 0 and stop > at:
            return start, value, stop
    return 0, {}, 0


def _opener(first: str, ends: list[str]) -> str:
    """Return the marker that opens a call: `first`, up to its first tag that ends no turn."""
    if "<" not in first:
        raise ValueError
    start = 0
    for tag in _TAG.finditer(first):
        if tag[0] not in ends:
            return first[start : tag.end()].strip()
        start = tag.end()
    return re.split(r"\bc\d{8}", first[start:].strip())[0]


def _common_start(one: str, other: str) -> int:
    """Return the length, in `one`, of the markup pieces that both texts begin with."""
    count = common_prefix(PIECE.findall(one), PIECE.findall(other))
    return [*PIECE.finditer(one)][count - 1].end() if count else 0


def _common_end(one: str, other: str) -> int:
    count = common_prefix(PIECE.findall(one)[::-1], PIECE.findall(other)[::-1])
    return len(one) - [*PIECE.finditer(one)][-count].start() if count else 0
