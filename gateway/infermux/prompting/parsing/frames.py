"""The markup around calls, as data: what a template was seen to write, or a family is known to."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from infermux.prompting.parsing.arguments import Schema, encode
from infermux.prompting.parsing.calls import NAME, Header, Tagged, read_name, read_object, spellings
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.values import Value, parse_value, read_key, read_members, read_value

# Markup is compared piece by piece, with any white space between: a tag, a word or a sign.
PIECE = re.compile(r'</?[^<>\s="]+>?|\w+|\S')
_CALL_ID = re.compile(r"c\d{8}")
_KEY = re.compile(r'[^<>"\n]*')
Finish = Callable[[], Read[bool]]
Schemas = Callable[[str], Schema]


def read_markup(s: Scanner, markup: str) -> Read[bool]:
    """Whether `markup` comes next. Any id will do where it has one."""
    for piece in PIECE.findall(markup):
        if _CALL_ID.fullmatch(piece):
            yield from s.run(NAME)
        elif not (yield from s.accept(*spellings(piece))):
            return False
    return True


def require_markup(s: Scanner, markup: str) -> Read[None]:
    if not (yield from read_markup(s, markup)):
        raise Malformed


class Body(Protocol):
    """How one call gives its name and arguments."""

    def read(self, s: Scanner, schemas: Schemas, finish: Finish) -> Read[ParsedCall]:
        """`finish` reads the markup that ends a call, and says whether it was there."""

    def opening(self, name: str | None) -> str:
        """What leads to JSON arguments, or without a name, to the name."""


@dataclass(frozen=True)
class Envelope:
    """One JSON object. With no `keys` for the name and the arguments, the name is the key."""

    keys: tuple[str, str] | None = ("name", "arguments")
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '

    def read(self, s: Scanner, schemas: Schemas, finish: Finish) -> Read[ParsedCall]:
        yield from s.expect("{")
        members: dict[str, Value] = {}
        while not members or (yield from s.accept(",")):
            if (key := (yield from read_key(s))) in members:
                raise Malformed
            members[key] = yield from read_value(s, 1)
        closed = yield from s.take("}")
        if self.keys:
            name, arguments = members.get(self.keys[0]), members.get(self.keys[1])
            # Under another key, arguments would be lost.
            others = members.keys() - {*self.keys, "id", "type"}
            if any(f'"{key}"' not in self.before_name for key in others):
                raise Malformed
            if isinstance(arguments, str) or (closed and arguments is None):
                arguments = parse_value(arguments) if isinstance(arguments, str) else {}
        elif len(members) == 1:
            name, arguments = members.popitem()
        else:
            raise Malformed
        named = isinstance(name, str) and name and NAME.fullmatch(name)
        if not (named and isinstance(arguments, dict) and (yield from finish())):
            raise Malformed
        return ParsedCall(named[0], encode(arguments, Schema()))

    def opening(self, name: str | None) -> str:
        return self.before_name + (name + self.after_name if name else "")


@dataclass(frozen=True)
class Named:
    """A name, and then JSON. `tags` or `keywords` allow another form of arguments too."""

    after_name: str
    tags: Tagged | None = None
    keywords: bool = False

    def read(self, s: Scanner, schemas: Schemas, finish: Finish) -> Read[ParsedCall]:
        name = yield from read_name(s)
        yield from require_markup(s, self.after_name)
        yield from s.space()
        as_json = yield from s.peek("{")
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


def tags(start: str, after_key: str, end: str, padded: bool = False, cdata: bool = False) -> Tagged:
    def header(s: Scanner) -> Read[Header]:
        key = yield from s.run(_KEY)
        yield from require_markup(s, after_key)
        return key, None

    return Tagged(start, header, end, padded, cdata)


def as_keywords(arguments: Mapping[str, Any]) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    return ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())


@dataclass(frozen=True)
class Frame:
    """`first` BODY `close`, then `more` BODY `close` for each further call, then `last`.

    Without `more`, each call has a `first` of its own.
    """

    first: str
    body: Body
    close: str = ""
    more: str = ""
    last: str = ""
