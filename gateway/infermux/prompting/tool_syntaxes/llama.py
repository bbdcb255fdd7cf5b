"""Llama 3 and 4: a reply that is nothing but JSON, or a list of Python calls."""

from infermux.prompting.parsing.arguments import encode
from infermux.prompting.parsing.calls import (
    envelope_opening,
    read_envelopes,
    read_name,
    read_object,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.parsing.values import read_members

_FUNCTION = "<function="


class Llama(ToolSyntax):
    name = "llama3"
    signs = (
        (r"<\|start_header_id\|>", "ipython", r'"parameters": |<function='),
        (r"<\|header_start\|>", "ipython"),
    )
    openers = ("<|python_tag|>", "<|python_start|>", _FUNCTION)
    bare = ("{", "[")
    inner = ("<|python_end|>", "</function>")
    stops = ("<|eom_id|>", "<|eom|>")
    ends = ("<|eot_id|>", "<|eot|>", "<|end_of_text|>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener == _FUNCTION:
            name = yield from read_name(s)
            yield from s.expect(">")
            arguments = yield from read_object(s)
            yield from self.require_close(s, "</function>")
            return [ParsedCall(name, arguments)]
        marked = opener not in self.bare
        first = (yield from s.accept(*self.bare)) if marked else opener
        yield from s.space()
        if first == "{" or (first and (yield from s.peek("{"))):
            calls = yield from read_envelopes(s, first, None if marked else self.tools)
        else:
            calls = [(yield from self._read_python_call(s, marked))]
            while first:
                offset = s.offset
                if (yield from s.expect(",", "]")) == "]" or (yield from s.accept("]")):
                    break
                calls.append((yield from self._read_python_call(s, marked))._replace(offset=offset))
        yield from self.require_close(s, "<|python_end|>")
        return calls

    def _read_python_call(self, s: Scanner, marked: bool) -> Read[ParsedCall]:
        name = yield from read_name(s)
        # Llama 3.1 writes `NAME.call(...)` for its built-in tools. Anything else may be a program.
        if name not in self.tools and not (marked and name.endswith(".call")):
            raise Malformed
        name = name if name in self.tools else name.removesuffix(".call")
        yield from s.expect("(")
        return ParsedCall(name, encode((yield from read_members(s, ")")), self.schema(name)))

    def opening(self, name: str | None, after: str) -> str:
        if self._uses_function_tag():
            return _FUNCTION + (f"{name}>" if name else "")
        if not after.strip():
            lead = ""
        elif after.lstrip().startswith('{"name"') and after.rstrip().endswith("}"):
            lead = "; "
        else:
            lead = "<|python_start|>" if self.shows(r"<\|header_start\|>") else "<|python_tag|>"
        return lead + envelope_opening(name, "parameters")

    def closing(self) -> str:
        return "</function>" if self._uses_function_tag() else "}"

    def _uses_function_tag(self) -> bool:
        return self.shows(_FUNCTION)
