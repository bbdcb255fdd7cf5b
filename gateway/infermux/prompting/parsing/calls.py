"""Readers for the forms of a call that several families share.

An envelope is a call written as one JSON object, with the tool's name and its arguments.
"""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from infermux.prompting.parsing.arguments import SchemaView, encode, encode_unquoted, json_object
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.values import Value, parse_value, read_key, read_members, read_value

NAME = re.compile(r"[\w.:/@$#+-]*")
_ONLY_CLOSING_TAGS = re.compile(r"(?:\s*</[^<>]+>)*\s*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_ENVELOPE_KEYS = frozenset({"name", *_ARGUMENT_KEYS, "id", "type", "function"})
# Reads the markup that ends a call. Its result is true if that markup was there.
ReadCallEnd = Callable[[], Read[object]]


def spellings(tag: str) -> tuple[str, ...]:
    """Return a closing tag, and the ways in which models misspell it."""
    if not (tag.startswith("</") and tag.endswith(">")):
        return (tag,)
    forms = ("</{}>", "</ {}>", "</{} >", "</ {} >", "< /{}>", "</{}/>", "<{}/>", "<{} />")
    return tuple(form.format(tag[2:-1]) for form in forms)


def read_name(s: Scanner) -> Read[str]:
    yield from s.space()
    if name := (yield from s.run(NAME)):
        return name
    raise Malformed


def read_object(s: Scanner) -> Read[str]:
    """Read an object, and return it as JSON text."""
    yield from s.expect("{")
    return encode((yield from read_members(s, "}")), SchemaView())


def object_follows(s: Scanner) -> Read[bool]:
    """Skip white space, and return whether a JSON object begins next."""
    yield from s.space()
    return bool((yield from s.peek("{")))


def envelope_opening(name: str | None, key: str) -> str:
    if name is None:
        return '{"name": "'
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '


def read_envelope(s: Scanner, known: Container[str] | None = None) -> Read[ParsedCall]:
    """Read the rest of `{"name": ..., "arguments": ...}`, after its first brace.

    Pass `known` if no marker preceded the call. It must then have one of those names, and
    arguments.
    """
    fields: dict[str, Value] = {}
    while True:
        key = yield from read_key(s)
        # Giving up early lets an answer that is ordinary JSON stream.
        if key not in _ENVELOPE_KEYS or key in fields:
            raise Malformed
        fields[key] = yield from read_value(s)
        if key == "name":
            _checked_name(fields, known)
        if not (yield from s.accept(",")):
            break
        yield from s.space()
        if (yield from s.peek("}")):
            break
    closed = yield from s.take("}")
    if isinstance(function := fields.get("function"), dict) and function.keys() <= _ENVELOPE_KEYS:
        fields = function
    given = [fields[key] for key in _ARGUMENT_KEYS if key in fields]
    if len(given) > 1 or (not given and (known is not None or not closed)):
        raise Malformed
    arguments = given[0] if given else {}
    parsed = parse_value(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(parsed, dict):
        raise Malformed
    return ParsedCall(_checked_name(fields, known), encode(parsed, SchemaView()))


def _checked_name(fields: dict[str, Value], known: Container[str] | None) -> str:
    name = fields.get("name")
    if not isinstance(name, str) or not name:
        raise Malformed
    if not (NAME.fullmatch(name) if known is None else name in known):
        raise Malformed
    return name


def read_envelopes(
    s: Scanner, first: str, known: Container[str] | None = None
) -> Read[list[ParsedCall]]:
    """Read consecutive envelopes, or an array of them, after the `first` brace or bracket."""
    if first == "[":
        yield from s.expect("{")
    calls = [(yield from read_envelope(s, known))]
    while True:
        offset = s.offset
        yield from s.accept(",", ";")
        if not (yield from s.accept("{")):
            break
        calls.append((yield from read_envelope(s, known))._replace(offset=offset))
    if first == "[" and not ((yield from s.take("]")) or (yield from s.exhausted())):
        raise Malformed
    return calls


class Header(NamedTuple):
    """What the opening tag of an argument says."""

    key: str
    # None unless the family's markup says whether the value is a string.
    is_string: bool | None = None


@dataclass(frozen=True)
class TagReader:
    """Reads arguments whose values stand between tags, with nothing escaped."""

    start: str
    # Reads from after `start` up to the value. It must not read past the start of `end`.
    header: Callable[[Scanner], Read[Header]]
    end: str
    # Whether a line break on each side of a value belongs to the tags.
    padded: bool = False
    # Whether a string may be wrapped in XML's CDATA.
    cdata: bool = False
    # The tag that closes the call.
    call_end: str = ""

    def read(self, s: Scanner, schema: SchemaView, finish: ReadCallEnd) -> Read[str]:
        """Read the arguments as JSON text, and the end of the call, which `finish` reads."""
        if not (yield from s.accept(self.start)):
            if not (yield from finish()):
                raise Malformed
            return "{}"
        members: dict[str, str] = {}
        header: Header | None = yield from self.header(s)
        while header:
            key, is_string = header
            text, header = yield from self._read_value(s, finish)
            if self.padded:
                text = text.removeprefix("\n").removesuffix("\n")
            if self.cdata and text.startswith("<![CDATA[") and text.endswith("]]>"):
                text, is_string = text[len("<![CDATA[") : -len("]]>")], True
            value = encode_unquoted(text, schema.member(key), is_string)
            if members.setdefault(key, value) != value:
                raise Malformed
        return json_object(members)

    def _read_value(self, s: Scanner, finish: ReadCallEnd) -> Read[tuple[str, Header | None]]:
        """Read a value and the next header. `end` counts only before a header or the call's end."""
        start = s.offset
        while closer := (yield from s.until(*spellings(self.end))):
            end = s.offset - len(closer)
            if (yield from s.accept(self.start)):
                try:
                    header = yield from self.header(s)
                except Malformed:
                    continue
                return s.since(start, end), header
            if (yield from s.exhausted()) or (yield from finish()):
                return s.since(start, end), None
        # The reply ended with no tag after the last value, so accept the call's closing tag.
        text, found, rest = s.since(start).rpartition(self.call_end or self.end)
        marked = any(tag in text for tag in (self.start, found, *spellings(self.end)))
        if found and not marked and _ONLY_CLOSING_TAGS.fullmatch(rest):
            return text, None
        raise Malformed


def call_id(number: int) -> str:
    """Make an id of nine letters and digits, the only kind that Mistral's templates accept."""
    return f"c{number:08}"
