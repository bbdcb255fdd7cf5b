"""Syntaxes that a `CallFrame` describes. Most are inferred from templates; these cannot be."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from infermux.prompting.parsing.frames import (
    PIECE,
    CallFrame,
    EnvelopeBody,
    NamedBody,
    read_markup,
    require_markup,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax


class FramedSyntax(ToolSyntax):
    frame: ClassVar[CallFrame]
    # The markup that precedes the text of an answer.
    answer_start = ""

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        frame = self.frame

        def finish() -> Read[bool]:
            if (yield from read_markup(s, frame.close)) or (yield from s.exhausted()):
                return True
            # Between tags, what seems to begin another call may be part of a value.
            if isinstance(frame.body, NamedBody) and frame.body.tags:
                return False
            return (yield from self.close(s))

        yield from require_markup(s, frame.first.partition(opener)[2])
        calls = [(yield from frame.body.read(s, self.schema, finish))]
        while frame.more:
            offset = s.offset
            yield from s.space()
            if not (yield from s.peek(*PIECE.findall(frame.more)[:1] or "{")):
                break
            yield from require_markup(s, frame.more)
            call = yield from frame.body.read(s, self.schema, finish)
            calls.append(call._replace(offset=offset))
        if not ((yield from read_markup(s, frame.last)) or (yield from self.close(s))):
            raise Malformed
        return calls

    def opening(self, name: str | None, after: str) -> str:
        frame = self.frame
        _, begun, group = after.rpartition(self.openers[0])
        call_ends = tuple(PIECE.findall(frame.close)[-1:] or "})")
        continues = frame.more and begun and group.rstrip().endswith(call_ends)
        return (frame.more if continues else frame.first) + frame.body.opening(name)

    def closing(self) -> str:
        frame = self.frame
        return "}" * isinstance(frame.body, EnvelopeBody) + frame.close + frame.last

    def write_all(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        frame = self.frame
        written = super().write_all(calls)
        # This cannot match inside the arguments, since no JSON string holds a raw line break.
        boundary = f"{frame.last}\n{frame.first}"
        return written.replace(boundary, frame.more) if frame.more else written

    def begin_answer(self, after: str) -> str:
        return "" if self.answer_start in after else self.answer_start


class Lfm2(FramedSyntax):
    """LFM2, whose first templates write no calls, and whose templates never escape a string."""

    name = "lfm2"
    signs = ((r"<\|tool_call_start\|>",), ("List of tools: ", r"<\|im_start\|>"))
    frame = CallFrame(
        "<|tool_call_start|>[", NamedBody("(", keywords=True), more=", ", last="]<|tool_call_end|>"
    )
    calls_in_text = True
    openers = ("<|tool_call_start|>",)
    inner = ("<|tool_call_end|>", "<|tool_response_start|>", "<|tool_response_end|>")
    ends = ("<|im_end|>",)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        def literal(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

        keywords = ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())
        return f"{self.opening(name, '')}{keywords}){self.closing()}"


class Granite3(FramedSyntax):
    """Granite 3, whose template explains how to call a tool, but writes no past calls."""

    name = "granite3"
    signs = ((r"<\|tool_call\|>", r"<\|start_of_role\|>"),)
    frame = CallFrame("<|tool_call|>[", EnvelopeBody(), more=", ", last="]")
    calls_in_text = True
    openers = ("<|tool_call|>",)
    noise = ("<response>", "</response>")
    ends = ("<|end_of_text|>",)


class Apriel(FramedSyntax):
    """Apriel, whose reasoning is delimited by phrases that its templates do not write back."""

    name = "apriel"
    signs = ((r"\[BEGIN FINAL RESPONSE\]", "<tool_calls>"),)
    frame = CallFrame("<tool_calls>[", EnvelopeBody(), more=", ", last="]</tool_calls>")
    thoughts: ClassVar[Mapping[str, str]] = {
        "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]"
    }
    thought_end = "\n[BEGIN FINAL RESPONSE]\n"
    openers = ("<tool_calls>",)
    inner = ("</tool_calls>",)
    stops = ("<|end|>",)
    ends = ("[END FINAL RESPONSE]", "</s>")
