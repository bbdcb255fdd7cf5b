"""The shapes of a call that several families use."""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass

from infermux.prompting.parsing.arguments import Schema, encode, encode_unquoted, join
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.values import (
    Value,
    parse_value,
    read_key,
    read_members,
    read_value,
)

NAME = re.compile(r"[\w.:/@$#+-]*")
_CLOSERS = re.compile(r"(?:\s*</[^<>]+>)*\s*")
_ARGUMENTS = ("arguments", "parameters")
_FIELDS = frozenset({"name", *_ARGUMENTS, "id", "type", "function"})


def spellings(tag: str) -> tuple[str, ...]:
    """A closing tag, and the ways in which models miswrite it."""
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
    yield from s.expect("{")
    return encode((yield from read_members(s, "}")), Schema())


def envelope_opening(name: str | None, key: str) -> str:
    if name is None:
        return '{"name": "'
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '


def read_envelope(s: Scanner, known: Container[str] | None = None) -> Read[ParsedCall]:
    """The rest of `{"name": ..., "arguments": ...}`, after its first brace.

    With `known`, no marker vouches for the call, so it must name one of those and have arguments.
    """
    fields: dict[str, Value] = {}
    while True:
        key = yield from read_key(s)
        # Giving up early lets an answer that is ordinary JSON stream.
        if key not in _FIELDS or key in fields:
            raise Malformed
        fields[key] = yield from read_value(s)
        if key == "name":
            _name(fields, known)
        if not (yield from s.accept(",")):
            break
        yield from s.space()
        if (yield from s.peek("}")):
            break
    closed = yield from s.take("}")
    if isinstance(function := fields.get("function"), dict) and function.keys() <= _FIELDS:
        fields = function
    given = [fields[key] for key in _ARGUMENTS if key in fields]
    if len(given) > 1 or (not given and (known is not None or not closed)):
        raise Malformed
    arguments = given[0] if given else {}
    parsed = parse_value(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(parsed, dict):
        raise Malformed
    return ParsedCall(_name(fields, known), encode(parsed, Schema()))


def _name(fields: dict[str, Value], known: Container[str] | None) -> str:
    name = fields.get("name")
    if not isinstance(name, str) or not name:
        raise Malformed
    if not (NAME.fullmatch(name) if known is None else name in known):
        raise Malformed
    return name


def read_envelopes(
    s: Scanner, first: str, known: Container[str] | None = None
) -> Read[list[ParsedCall]]:
    """Envelopes in a row or in an array, after the `first` bracket or brace."""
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


# A parameter's name, and whether the family says that it is a string.
Header = tuple[str, bool | None]


@dataclass(frozen=True)
class Tagged:
    """Arguments that stand between tags, with nothing escaped."""

    start: str
    # Reads from after `start` to the value. It must not read past the start of `end`.
    header: Callable[[Scanner], Read[Header]]
    end: str
    # Whether a line break on each side belongs to the tags.
    padded: bool = False
    # Whether a string may be wrapped as XML's character data.
    cdata: bool = False
    # The tag that closes the call.
    call_end: str = ""

    def read(self, s: Scanner, schema: Schema, finish: Callable[[], Read[bool]]) -> Read[str]:
        """The arguments, up to and including the end of the call, which `finish` reads."""
        if not (yield from s.accept(self.start)):
            if not (yield from finish()):
                raise Malformed
            return "{}"
        members: dict[str, str] = {}
        header: Header | None = yield from self.header(s)
        while header:
            key, is_string = header
            text, header = yield from self._value(s, finish)
            if self.padded:
                text = text.removeprefix("\n").removesuffix("\n")
            if self.cdata and text.startswith("<![CDATA[") and text.endswith("]]>"):
                text, is_string = text[len("<![CDATA[") : -len("]]>")], True
            value = encode_unquoted(text, schema.member(key), is_string)
            if members.setdefault(key, value) != value:
                raise Malformed
        return join(members)

    def _value(
        self, s: Scanner, finish: Callable[[], Read[bool]]
    ) -> Read[tuple[str, Header | None]]:
        """A closing tag ends the value only before another parameter or the end of the call."""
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
        # The reply has ended, so if it closes the call, the last value can only end there.
        text, found, rest = s.since(start).rpartition(self.call_end or self.end)
        marked = any(tag in text for tag in (self.start, found, *spellings(self.end)))
        if found and not marked and _CLOSERS.fullmatch(rest):
            return text, None
        raise Malformed


def call_id(number: int) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    return f"c{number:08}"
