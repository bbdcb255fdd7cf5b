"""DeepSeek: JSON between special tokens (V3, R1, V3.1), or DSML tags (V3.2 and later)."""

import re

from infermux.prompting.parsing.calls import (
    Header,
    TagReader,
    object_follows,
    read_name,
    read_object,
    spellings,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _token(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


_CALLS, _CALLS_END = _token("tool calls begin"), _token("tool calls end")
_CALL, _CALL_END = _token("tool call begin"), _token("tool call end")
_SEPARATOR = _token("tool sep")
_DSML = f"{_BAR}DSML{_BAR}"
_GROUP_TAGS = ("function_calls", "tool_calls", " calls")
_KEY = re.compile(r'[^"<\n]*')


def _read_header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    yield from s.expect('"')
    flag = yield from s.accept('string="true"', 'string="false"')
    yield from s.expect(">")
    return Header(key, "true" in flag if flag else None)


# Keyed by the tag that begins a call. Since V4.1, a space comes before each tag's name.
_INVOKES = {
    f'<{mark}invoke name="': TagReader(
        f'<{mark}parameter name="', _read_header, f"</{mark}parameter>", call_end=f"</{mark}invoke>"
    )
    for mark in (_DSML, f"{_DSML} ")
}
_INVOKE_ENDS = tuple(tags.call_end for tags in _INVOKES.values())
_PARAMETERS = tuple(tag for tags in _INVOKES.values() for tag in (tags.start, tags.end))


class DeepSeek(ToolSyntax):
    name = "deepseek"
    signs = (("tool▁calls▁begin",), (_DSML,))
    thought_end = "</think>"
    openers = (_CALLS, _CALL, *(f"<{_DSML}{group}>" for group in _GROUP_TAGS), *_INVOKES)
    trailers = (_CALLS_END, *(f"</{_DSML}{group}>" for group in _GROUP_TAGS))
    inner = (_CALL_END, _SEPARATOR, *_INVOKE_ENDS, *_PARAMETERS)
    stops = (_token("tool outputs begin"), _token("tool output begin"))
    ends = (_token("end of sentence"),)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener not in (_CALL, *_INVOKES):
            opener = yield from s.expect(_CALL, *_INVOKES)
        name = yield from read_name(s)
        if opener in _INVOKES:
            return [ParsedCall(name, (yield from self._read_invoke(s, name, _INVOKES[opener])))]
        yield from s.expect(_SEPARATOR)
        # Before V3.1, the call's type came first.
        if name == "function" and not (yield from object_follows(s)):
            name = yield from read_name(s)
        if (yield from s.accept("```")):
            yield from s.take("json")
        arguments = yield from read_object(s)
        yield from s.accept("```")
        yield from self.require_close(s, _CALL_END, _CALLS_END)
        return [ParsedCall(name, arguments)]

    def _read_invoke(self, s: Scanner, name: str, tags: TagReader) -> Read[str]:
        yield from s.expect('">')
        if not (yield from object_follows(s)):
            closers = spellings(tags.call_end)
            return (yield from tags.read(s, self.schema(name), lambda: s.take(*closers)))
        arguments = yield from read_object(s)
        yield from self.require_close(s, tags.call_end)
        return arguments

    def opening(self, name: str | None, after: str) -> str:
        continues = after.rstrip().endswith((_CALL_END, *_INVOKE_ENDS))
        if self.shows(_DSML):
            lead = "" if continues else f"\n\n<{_DSML}{self._group_tag()}>\n"
            return f'{lead}<{self._tag_prefix()}invoke name="' + (f'{name}">\n' if name else "")
        lead = _CALL if continues else _CALLS + _CALL
        if self._uses_code_fence():
            return f"{lead}function{_SEPARATOR}" + (f"{name}\n```json\n" if name else "")
        return lead + (name + _SEPARATOR if name else "")

    def closing(self) -> str:
        if self.shows(_DSML):
            return f"\n</{self._tag_prefix()}invoke>\n</{_DSML}{self._group_tag()}>"
        return ("\n```" if self._uses_code_fence() else "") + _CALL_END + _CALLS_END

    def _tag_prefix(self) -> str:
        return _DSML + " " * (self._group_tag() == " calls")

    def _group_tag(self) -> str:
        if self.shows(rf"({_DSML}|['\"]) calls>"):
            return " calls"
        return "function_calls" if self.shows(rf"({_DSML}|')function_calls>") else "tool_calls"

    def _uses_code_fence(self) -> bool:
        return self.shows(rf"{_SEPARATOR}[^{{]{{0,200}}```json")
