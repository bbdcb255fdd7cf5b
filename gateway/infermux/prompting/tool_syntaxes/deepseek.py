"""DeepSeek: JSON between special tokens (V3, R1, V3.1), or DSML tags (V3.2 and later)."""

import re

from infermux.prompting.parsing.calls import Header, Tagged, read_name, read_object, spellings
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
_GROUPS = ("function_calls", "tool_calls", " calls")
_KEY = re.compile(r'[^"<\n]*')


def _header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    yield from s.expect('"')
    flag = yield from s.accept('string="true"', 'string="false"')
    yield from s.expect(">")
    return key, "true" in flag if flag else None


# By the tag that begins a call. Since V4.1, a space comes before each tag's name.
_INVOKES = {
    f'<{mark}invoke name="': Tagged(
        f'<{mark}parameter name="', _header, f"</{mark}parameter>", call_end=f"</{mark}invoke>"
    )
    for mark in (DSML, f"{DSML} ")
}
_INVOKE_ENDS = tuple(tags.call_end for tags in _INVOKES.values())
_PARAMETERS = tuple(tag for tags in _INVOKES.values() for tag in (tags.start, tags.end))


class DeepSeek(ToolSyntax):
    name = "deepseek"
    signs = (("tool▁calls▁begin",), (DSML,))
    thought_end = "</think>"
    openers = (_CALLS, _CALL, *(f"<{DSML}{group}>" for group in _GROUPS), *_INVOKES)
    trailers = (_CALLS_END, *(f"</{DSML}{group}>" for group in _GROUPS))
    inner = (_CALL_END, _SEPARATOR, *_INVOKE_ENDS, *_PARAMETERS)
    stops = (_token("tool outputs begin"), _token("tool output begin"))
    ends = (_token("end of sentence"),)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener not in (_CALL, *_INVOKES):
            opener = yield from s.expect(_CALL, *_INVOKES)
        name = yield from read_name(s)
        if opener in _INVOKES:
            return [ParsedCall(name, (yield from self._invoke(s, name, _INVOKES[opener])))]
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

    def _invoke(self, s: Scanner, name: str, tags: Tagged) -> Read[str]:
        def finish() -> Read[bool]:
            return bool((yield from s.take(*spellings(tags.call_end))))

        yield from s.expect('">')
        yield from s.space()
        if not (yield from s.peek("{")):
            return (yield from tags.read(s, self.schema(name), finish))
        arguments = yield from read_object(s)
        yield from self.require_close(s, tags.call_end)
        return arguments

    def opening(self, name: str | None, after: str) -> str:
        continues = after.rstrip().endswith((_CALL_END, *_INVOKE_ENDS))
        if self.shows(DSML):
            lead = "" if continues else f"\n\n<{DSML}{self._group()}>\n"
            return f'{lead}<{self._mark()}invoke name="' + (f'{name}">\n' if name else "")
        lead = _CALL if continues else _CALLS + _CALL
        if self._fenced():
            return f"{lead}function{_SEPARATOR}" + (f"{name}\n```json\n" if name else "")
        return lead + (name + _SEPARATOR if name else "")

    def closing(self) -> str:
        if self.shows(DSML):
            return f"\n</{self._mark()}invoke>\n</{DSML}{self._group()}>"
        return ("\n```" if self._fenced() else "") + _CALL_END + _CALLS_END

    def _mark(self) -> str:
        return DSML + " " * (self._group() == " calls")

    def _group(self) -> str:
        if self.shows(rf"({DSML}|['\"]) calls>"):
            return " calls"
        return "function_calls" if self.shows(rf"({DSML}|')function_calls>") else "tool_calls"

    def _fenced(self) -> bool:
        return self.shows(rf"{_SEPARATOR}[^{{]{{0,200}}```json")
