"""Learns a tool syntax from the way a template writes calls, thoughts and answers."""

import contextlib
import itertools
import json
import re
from typing import Any

from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.renderer import Renderer
from infermux.prompting.parsing.frames import PIECE, Body, Envelope, Frame, Named, tags
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.tool_syntaxes.framed import Framed

_TAG = re.compile(r'<[^<>\s="]+>')
_ARGUMENTS = {"qzkey1": "qzvalue1", "qzkey2": "qzvalue2"}
_NAMES = ("qzname1", "qzname2")
_SCHEMA = {"properties": {key: {"type": "string", "description": "A key."} for key in _ARGUMENTS}}
_TOOLS = [{"function": {"name": name, "parameters": _SCHEMA}} for name in _NAMES]


def learn_syntax(source: str) -> type[ToolSyntax] | None:
    """None if the template writes no calls, or sets them off by nothing but ordinary text."""
    renderer = Renderer(source, ToolSyntax())
    for as_text in (False, True):
        with contextlib.suppress(ValueError, IndexError):
            return _Learner(renderer, as_text).syntax("<![CDATA[" in source)
    return None


class _Learner:
    """Raises ValueError or IndexError where a probe does not come out as a syntax would have it."""

    def __init__(self, renderer: Renderer, as_text: bool) -> None:
        self._renderer = renderer
        self._caps = TemplateCapabilities(arguments_as_text=as_text, needs_reasoning=True)

    def _turn(self, *names: str, key: str = "reasoning_content", **message: Any) -> str:
        """What follows the user's words, when the assistant replies with these calls."""
        calls = [{"id": n, "function": {"name": n, "arguments": _ARGUMENTS}} for n in names]
        messages = [
            {"role": "user", "content": "qzuser"},
            {"role": "assistant", "tool_calls": calls, **message},
        ]
        caps = self._caps._replace(reasoning=key)
        text = self._renderer.attempt(caps, messages, _TOOLS, add_generation_prompt=False)
        return text.partition("qzuser")[2]

    def syntax(self, cdata: bool) -> type[ToolSyntax]:
        before_answer, after_answer = self._turn(content="qzanswer").split("qzanswer")
        thoughts, thought_end = self._thoughts()
        one_call = self._turn(_NAMES[0])
        before, body, after = _split(one_call, _NAMES[0], cdata)

        def unthinking(markup: str) -> str:
            return markup.rpartition(thought_end.strip())[2]

        shared = _common_start(before, before_answer)
        first = unthinking(before[shared:]).lstrip()
        answer_start = unthinking(before_answer[shared:])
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
        return type("Learnt", (Framed,), fields)

    def _thoughts(self) -> tuple[dict[str, str], str]:
        for key in ("reasoning_content", "reasoning", "thinking"):
            text = self._turn(_NAMES[0], key=key, reasoning_content="qzthought")
            before, found, after = text.partition("qzthought")
            if found and (closer := _TAG.search(after)):
                end = after[: closer.end()]
                # Some begin a new message after it, with the same header as the thought's.
                again = re.match(rf"{_TAG.pattern}\w+|\s*", after[closer.end() :])
                end += again[0] if again and again[0].strip() in before else ""
                return {_TAG.findall(before)[-1]: closer[0]}, end
        return dict(ToolSyntax.thoughts), ToolSyntax.thought_end

    def _frame(self, first: str, body: Body, ending: str, cdata: bool) -> Frame:
        both = self._turn(*_NAMES)
        if _NAMES[1] not in both:
            return Frame(first, body, ending)
        between = _split(_split(both, _NAMES[0], cdata)[2], _NAMES[1], cdata)[0]
        if "".join(between.split()) == "".join((ending + first).split()):
            return Frame(first, body, ending)
        shared = _common_start(between, ending)
        return Frame(first, body, ending[:shared], between[shared:] or " ", ending[shared:])


def _split(text: str, name: str, cdata: bool) -> tuple[str, Body, str]:
    """What precedes the call to `name`, how the call is written, and what follows."""
    at = text.index(name)
    end = at + len(name)
    start, value, stop = _object_around(text, at)
    if value:
        arguments = text.rindex("{", 0, text.index("qzkey1", at))
        by_value = {json.dumps(member): key for key, member in value.items()}
        keys = by_value.get(json.dumps(name), ""), by_value.get(json.dumps(_ARGUMENTS), "")
        if not (all(keys) or value == {name: _ARGUMENTS}):
            raise ValueError
        envelope = Envelope(keys if all(keys) else None, text[start:at], text[end:arguments])
        return text[:start], envelope, text[stop:]
    start, value, stop = _object_around(text, text.index("qzkey1", end))
    if value == _ARGUMENTS:
        return text[:at], Named(text[end:start]), text[stop:]
    to_key, to_value, to_next, _, rest = re.split(r"qz(?:key|value)\d", text[end:], maxsplit=4)
    if to_key.strip() == "(":
        return text[:at], Named("(", keywords=True), rest.split(")", 1)[1]
    opens = _common_end(to_key, to_next)
    closer = to_next[: len(to_next) - opens]
    if not (opens and _TAG.fullmatch(closer.strip()) and "qz" not in closer):
        raise ValueError
    padded = to_value.endswith("\n") and closer.startswith("\n")
    tagged = tags(to_next[-opens:], to_value, closer.strip(), padded=padded, cdata=cdata)
    return text[:at], Named(to_key[:-opens], tagged), rest.split(closer.strip(), 1)[1]


def _object_around(text: str, at: int) -> tuple[int, dict[str, Any], int]:
    start = text.rfind("{", 0, at)
    with contextlib.suppress(ValueError):
        value, stop = json.JSONDecoder().raw_decode(text, max(start, 0))
        if start >= 0 and stop > at:
            return start, value, stop
    return 0, {}, 0


def _opener(first: str, ends: list[str]) -> str:
    """Up to the first tag that does not also end a turn."""
    if "<" not in first:
        raise ValueError
    start = 0
    for tag in _TAG.finditer(first):
        if tag[0] not in ends:
            return first[start : tag.end()].strip()
        start = tag.end()
    return re.split(r"\bc\d{8}", first[start:].strip())[0]


def _same(ones: list[re.Match[str]], others: list[re.Match[str]]) -> list[re.Match[str]]:
    pairs = itertools.takewhile(
        lambda pair: pair[0][0] == pair[1][0], zip(ones, others, strict=False)
    )
    return [one for one, _ in pairs]


def _common_start(one: str, other: str) -> int:
    """The length in `one` of the pieces that both begin with."""
    same = _same([*PIECE.finditer(one)], [*PIECE.finditer(other)])
    return same[-1].end() if same else 0


def _common_end(one: str, other: str) -> int:
    same = _same([*PIECE.finditer(one)][::-1], [*PIECE.finditer(other)][::-1])
    return len(one) - same[-1].start() if same else 0
