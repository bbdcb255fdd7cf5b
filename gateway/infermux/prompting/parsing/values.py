"""One reader for JSON, Python literals and Gemma's notation, since models mix them."""

import re
import sys
from dataclasses import dataclass
from typing import TypeAlias

from infermux.prompting.parsing.scanner import Malformed, Read, Scanner

GEMMA_QUOTE = '<|"|>'
# Arguments nested more deeply could not be given back to a template.
MAX_DEPTH = 64

_QUOTED = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "\"'"}
_WORD = re.compile(r"""[^,{}\[\]()<>"'\n]*""")
_KEY = re.compile(r"[^:=,{}()<\n]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("bfnrt\\/\"'", "\b\f\n\r\t\\/\"'", strict=True))


@dataclass(frozen=True)
class BareWord:
    """A value without quotes, whose type may depend on the tool's schema."""

    text: str


Value: TypeAlias = "str | BareWord | list[Value] | dict[str, Value]"


def read_value(s: Scanner, depth: int = 0) -> Read[Value]:
    start = yield from s.accept('"', GEMMA_QUOTE, "{", "[", "'")
    if not start:
        if word := (yield from s.run(_WORD)).rstrip():
            return BareWord(word)
        raise Malformed
    if start not in "{[":
        return (yield from _read_string(s, start, ",}])"))
    if depth >= MAX_DEPTH:
        raise Malformed
    if start == "{":
        return (yield from read_members(s, "}", depth))
    items: list[Value] = []
    while not (yield from s.accept("]")):
        items.append((yield from read_value(s, depth + 1)))
        if (yield from s.expect(",", "]")) == "]":
            break
    return items


def read_members(s: Scanner, close: str, depth: int = 0) -> Read[dict[str, Value]]:
    """Read the rest of an object, or of a call's keyword arguments, through `close`."""
    members: dict[str, Value] = {}
    while not (yield from s.accept(close)):
        key = yield from read_key(s)
        value = yield from read_value(s, depth + 1)
        if members.setdefault(key, value) != value:
            raise Malformed
        if (yield from s.expect(",", close)) == close:
            break
    return members


def read_key(s: Scanner) -> Read[str]:
    if quote := (yield from s.accept('"', "'", GEMMA_QUOTE)):
        key = yield from _read_string(s, quote, ":=")
    else:
        key = (yield from s.run(_KEY)).rstrip(" ")
    yield from s.expect(":", "=")
    return key


def parse_value(text: str) -> "Value | None":
    """Parse the whole of `text` as one value. Return None if it is not one."""
    found: list[Value] = []

    def read(s: Scanner) -> Read[None]:
        value = yield from read_value(s, 1)
        yield from s.space()
        if (yield from s.exhausted()):
            found.append(value)

    scanner = Scanner(read)
    try:
        scanner.feed(text)
        scanner.end()
    except Malformed:
        return None
    return found[0] if found else None


def _read_string(s: Scanner, quote: str, followers: str) -> Read[str]:
    start = s.offset
    if quote == GEMMA_QUOTE:
        # Nothing is escaped, so only what follows a quote shows that it ends the string.
        while (yield from s.until(quote)):
            end = s.offset - len(quote)
            yield from s.space()
            if (yield from s.peek(*followers)):
                return s.since(start, end)
        raise Malformed
    while True:
        yield from s.run(_QUOTED[quote])
        if (yield from s.character()) == quote:
            return _ESCAPE.sub(_unescape, s.since(start, s.offset - 1))
        # The character was a backslash at the end of a chunk, so skip the one that it escapes.
        yield from s.character()


def _unescape(match: re.Match[str]) -> str:
    if len(match[1]) == 1:
        return _ESCAPED.get(match[1], match[0])
    code = int(match[1][1:], 16)
    return chr(code) if code <= sys.maxunicode else match[0]
