"""Describes a family's call markup as data, so that it can be inferred from a template."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from infermux.prompting.parsing.arguments import SchemaView, encode
from infermux.prompting.parsing.calls import (
    NAME,
    Header,
    ReadCallEnd,
    TagReader,
    object_follows,
    read_name,
    read_object,
    spellings,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.values import Value, parse_value, read_key, read_members, read_value

# Markup is compared a piece at a time, ignoring white space. A piece is a tag, a word or a symbol.
PIECE = re.compile(r'</?[^<>\s="]+>?|\w+|\S')
_CALL_ID = re.compile(r"c\d{8}")
_KEY = re.compile(r'[^<>"\n]*')
SchemaLookup = Callable[[str], SchemaView]


def read_markup(s: Scanner, markup: str) -> Read[bool]:
    """Read `markup`, and return whether it was there. Any call id matches an id in it."""
    for piece in PIECE.findall(markup):
        if _CALL_ID.fullmatch(piece):
            yield from s.run(NAME)
        elif not (yield from s.accept(*spellings(piece))):
            return False
    return True


def require_markup(s: Scanner, markup: str) -> Read[None]:
    if not (yield from read_markup(s, markup)):
        raise Malformed


@dataclass(frozen=True)
class EnvelopeBody:
    """A call as one JSON object, with `keys` for its name and arguments, or `{NAME: ARGUMENTS}`."""

    keys: tuple[str, str] | None = ("name", "arguments")
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '

    def read(self, s: Scanner, schemas: SchemaLookup, finish: ReadCallEnd) -> Read[ParsedCall]:
        yield from s.expect("{")
        members: dict[str, Value] = {}
        while not members or (yield from s.accept(",")):
            if (key := (yield from read_key(s))) in members:
                raise Malformed
            members[key] = yield from read_value(s, 1)
        closed = yield from s.take("}")
        if self.keys:
            name, arguments = members.get(self.keys[0]), members.get(self.keys[1])
            # Any other key might hold the arguments, which would then be lost.
            others = members.keys() - {*self.keys, "id", "type"}
            if any(f'"{key}"' not in self.before_name for key in others):
                raise Malformed
            if isinstance(arguments, str):
                arguments = parse_value(arguments)
            elif closed and arguments is None:
                arguments = {}
        elif len(members) == 1:
            name, arguments = members.popitem()
        else:
            raise Malformed
        named = isinstance(name, str) and name and NAME.fullmatch(name)
        if not (named and isinstance(arguments, dict) and (yield from finish())):
            raise Malformed
        return ParsedCall(named[0], encode(arguments, SchemaView()))

    def opening(self, name: str | None) -> str:
        return self.before_name + (name + self.after_name if name else "")


@dataclass(frozen=True)
class NamedBody:
    """A call as a name, and then JSON. `tags` or `keywords` allow those forms of arguments too."""

    after_name: str
    tags: TagReader | None = None
    keywords: bool = False

    def read(self, s: Scanner, schemas: SchemaLookup, finish: ReadCallEnd) -> Read[ParsedCall]:
        name = yield from read_name(s)
        yield from require_markup(s, self.after_name)
        as_json = yield from object_follows(s)
        if self.tags and not as_json:
            return ParsedCall(name, (yield from self.tags.read(s, schemas(name), finish)))
        if self.keywords and not as_json:
            arguments = encode((yield from read_members(s, ")")), schemas(name))
        else:
            arguments = yield from read_object(s)
            if self.keywords:
                yield from s.accept(")")
        if not (yield from finish()):
            raise Malformed
        return ParsedCall(name, arguments)

    def opening(self, name: str | None) -> str:
        return name + self.after_name if name else ""


# The part of a call that has its name and its arguments.
CallBody = EnvelopeBody | NamedBody


def tagged_arguments(
    start: str, after_key: str, end: str, padded: bool = False, cdata: bool = False
) -> TagReader:
    def header(s: Scanner) -> Read[Header]:
        key = yield from s.run(_KEY)
        yield from require_markup(s, after_key)
        return Header(key)

    return TagReader(start, header, end, padded, cdata)


@dataclass(frozen=True)
class CallFrame:
    """The markup around calls: `first` BODY `close`, `more` BODY `close` for each other, `last`.

    Without `more`, each call has a `first` of its own.
    """

    first: str
    body: CallBody
    close: str = ""
    more: str = ""
    last: str = ""
