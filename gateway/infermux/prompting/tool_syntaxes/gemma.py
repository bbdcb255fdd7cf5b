"""Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:2}<tool_call|>`."""

from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.arguments import encode
from infermux.prompting.parsing.calls import read_name
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.parsing.values import GEMMA_QUOTE, read_members


class Gemma(ToolSyntax):
    name = "gemma4"
    signs = ((r"<\|tool_call>",),)
    thoughts: ClassVar[Mapping[str, str]] = {"<|channel>": "<channel|>"}
    thinks_anywhere = True
    thought_label = "thought"
    thought_end = "\n<channel|>"
    openers = ("<|tool_call>",)
    noise = ("<channel|>",)
    inner = ("<tool_call|>", GEMMA_QUOTE)
    stops = ("<|tool_response>", "<tool_response|>", "<turn|>")
    ends = ("<eos>",)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        yield from s.accept("call:")
        name = yield from read_name(s)
        bracket = yield from s.expect("{", "(")
        members = yield from read_members(s, "}" if bracket == "{" else ")")
        yield from self.require_close(s, "<tool_call|>")
        return [ParsedCall(name, encode(members, self.schema(name)))]

    def opening(self, name: str | None, after: str) -> str:
        return f"<|tool_call>call:{name or ''}"

    def closing(self) -> str:
        return "<tool_call|>"
