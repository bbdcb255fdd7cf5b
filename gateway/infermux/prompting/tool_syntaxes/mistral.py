"""Mistral: `[TOOL_CALLS]`, then a JSON array (up to Small 3.1) or `NAME[ARGS]{...}` (later)."""

from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.calls import (
    call_id,
    envelope_opening,
    read_envelopes,
    read_name,
    read_object,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_CALLS = "[TOOL_CALLS]"


class Mistral(ToolSyntax):
    name = "mistral"
    signs = ((r"\[TOOL_CALLS\]",),)
    thoughts: ClassVar[Mapping[str, str]] = {"[THINK]": "[/THINK]"}
    thinks_anywhere = True
    thought_end = "[/THINK]"
    openers = (_CALLS,)
    inner = ("[ARGS]", "[CALL_ID]")
    stops = ("[TOOL_RESULTS]",)
    ends = ("</s>",)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if first := (yield from s.accept("[", "{")):
            return (yield from read_envelopes(s, first))
        name = yield from read_name(s)
        if (yield from s.accept("[CALL_ID]")):
            yield from read_name(s)
        yield from s.accept("[ARGS]")
        return [ParsedCall(name, (yield from read_object(s)))]

    def opening(self, name: str | None, after: str) -> str:
        if self._uses_array():
            continues = _CALLS in after and after.endswith("}")
            return (", " if continues else f"{_CALLS}[") + envelope_opening(name, "arguments")
        if name is None:
            return _CALLS
        number = self.prompt.count(_CALLS) + after.count(_CALLS)
        id_markup = f"[CALL_ID]{call_id(number)}" if self.shows(r"\[CALL_ID\]") else ""
        return f"{_CALLS}{name}{id_markup}[ARGS]"

    def closing(self) -> str:
        return "}]" if self._uses_array() else ""

    def _uses_array(self) -> bool:
        return self.shows(r"\[TOOL_CALLS\] ?\[") or not self.shows(r"\[(ARGS|SYSTEM_PROMPT)\]")
