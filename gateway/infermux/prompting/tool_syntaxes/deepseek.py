"""DeepSeek: JSON between special tokens (V3, R1, V3.1), or DSML tags (V3.2, V4)."""

import re

from infermux.prompting.parsing.calls import Header, Tagged, read_name, read_object
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _token(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


_CALLS, _CALLS_END = _token("tool calls begin"), _token("tool calls end")
_CALL, _CALL_END = _token("tool call begin"), _token("tool call end")
_SEPARATOR = _token("tool sep")
DSML = f"{_BAR}DSML{_BAR}"
_GROUPS = ("function_calls", "tool_calls")
_INVOKE, _INVOKE_END = f'<{DSML}invoke name="', f"</{DSML}invoke>"
_KEY = re.compile(r'[^"<\n]*')


def _header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    yield from s.expect('"')
    flag = yield from s.accept('string="true"', 'string="false"')
    yield from s.expect(">")
    return key, "true" in flag if flag else None


_PARAMETERS = Tagged(f'<{DSML}parameter name="', _header, f"</{DSML}parameter>")


class DeepSeek(ToolSyntax):
    name = "deepseek"
    signs = (("tool▁calls▁begin",), (DSML,))
    thought_end = "</think>"
    openers = (_CALLS, _CALL, *(f"<{DSML}{group}>" for group in _GROUPS), _INVOKE)
    trailers = (_CALLS_END, *(f"</{DSML}{group}>" for group in _GROUPS))
    inner = (_CALL_END, _SEPARATOR, _INVOKE_END, _PARAMETERS.start, _PARAMETERS.end)
    stops = (_token("tool outputs begin"), _token("tool output begin"))
    ends = (_token("end of sentence"),)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener not in (_CALL, _INVOKE):
            opener = yield from s.expect(_CALL, _INVOKE)
        name = yield from read_name(s)
        if opener == _INVOKE:
            return [ParsedCall(name, (yield from self._invoke(s, name)))]
        yield from s.expect(_SEPARATOR)
        yield from s.space()
        # Before V3.1, the call's type came first.
        if name == "function" and not (yield from s.peek("{")):
            name = yield from read_name(s)
        if (yield from s.accept("```")):
            yield from s.take("json")
        arguments = yield from read_object(s)
        yield from s.accept("```")
        yield from self.require_close(s, _CALL_END, _CALLS_END)
        return [ParsedCall(name, arguments)]

    def _invoke(self, s: Scanner, name: str) -> Read[str]:
        def finish() -> Read[bool]:
            return bool((yield from s.take(_INVOKE_END)))

        yield from s.expect('">')
        yield from s.space()
        if not (yield from s.peek("{")):
            return (yield from _PARAMETERS.read(s, self.schema(name), finish))
        arguments = yield from read_object(s)
        yield from self.require_close(s, _INVOKE_END)
        return arguments

    def opening(self, name: str | None, after: str) -> str:
        continues = after.rstrip().endswith((_CALL_END, _INVOKE_END))
        if self.shows(DSML):
            lead = "" if continues else f"\n\n<{DSML}{self._group()}>\n"
            return lead + _INVOKE + (f'{name}">\n' if name else "")
        lead = _CALL if continues else _CALLS + _CALL
        if self._fenced():
            return f"{lead}function{_SEPARATOR}" + (f"{name}\n```json\n" if name else "")
        return lead + (name + _SEPARATOR if name else "")

    def closing(self) -> str:
        if self.shows(DSML):
            return f"\n{_INVOKE_END}\n</{DSML}{self._group()}>"
        return ("\n```" if self._fenced() else "") + _CALL_END + _CALLS_END

    def _group(self) -> str:
        return "function_calls" if self.shows(rf"({DSML}|')function_calls>") else "tool_calls"

    def _fenced(self) -> bool:
        return self.shows(rf"{_SEPARATOR}[^{{]{{0,200}}```json")
