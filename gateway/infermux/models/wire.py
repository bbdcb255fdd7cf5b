"""Just enough of FlatBuffers and Protocol Buffers to read a model's header without its library.

Damaged input raises one of `DAMAGE`.
"""

import struct
from collections.abc import Iterator
from mmap import mmap

DAMAGE = (struct.error, ValueError, LookupError, TypeError)


class Table:
    """A FlatBuffers table. Fields go by their place in the schema, and a union takes two."""

    def __init__(self, data: bytes | mmap, pointer: int = 0) -> None:
        self._data = data
        self._at = self._follow(pointer)

    def _read(self, kind: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset is negative")
        return int(struct.unpack_from("<" + kind, self._data, at)[0])

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("I", pointer)

    def _find(self, field: int) -> int | None:
        layout, entry = self._at - self._read("i", self._at), 4 + 2 * field
        offset = self._read("H", layout + entry) if entry < self._read("H", layout) else 0
        return self._at + offset if offset else None

    def _items(self, field: int, size: int) -> range:
        if (pointer := self._find(field)) is None:
            return range(0)
        start = self._follow(pointer) + 4
        end = start + size * self._read("I", start - 4)
        if end > len(self._data):
            raise ValueError("a list runs past the end")
        return range(start, end, size)

    def number(self, field: int, kind: str) -> int:
        """`kind` is a format character of the struct module."""
        at = self._find(field)
        return 0 if at is None else self._read(kind, at)

    def numbers(self, field: int, kind: str) -> list[int]:
        return [self._read(kind, at) for at in self._items(field, struct.calcsize("<" + kind))]

    def text(self, field: int) -> str:
        place = self._items(field, 1)
        return self._data[place.start : place.stop].decode()

    def table(self, field: int) -> "Table":
        if (pointer := self._find(field)) is None:
            raise ValueError("a table is missing")
        return Table(self._data, pointer)

    def tables(self, field: int) -> Iterator["Table"]:
        return (Table(self._data, at) for at in self._items(field, 4))

    def item(self, field: int, index: int) -> "Table":
        return Table(self._data, self._items(field, 4)[index])


class Message:
    """A Protocol Buffers message. Fields go by number."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._strings: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, kind = divmod(key, 8)
            if kind == 0:
                self._numbers[field], at = _varint(data, at)
                continue
            size, at = _varint(data, at) if kind == 2 else ({1: 8, 5: 4}[kind], at)
            if at + size > len(data):
                raise ValueError("a field runs past the end")
            self._strings.setdefault(field, []).append(data[at : at + size])
            at += size

    def number(self, field: int) -> int | None:
        return self._numbers.get(field)

    def real(self, field: int) -> float | None:
        """A float, without the digits that its 32 bits make up."""
        found = self._strings.get(field)
        return round(float(struct.unpack("<f", found[-1])[0]), 6) if found else None

    def text(self, field: int) -> str:
        return self._strings.get(field, [b""])[-1].decode()

    def message(self, field: int) -> "Message":
        return Message(self._strings.get(field, [b""])[-1])

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self._strings.get(field, ()))

    def nested(self) -> list[int]:
        """The fields that hold something other than a number."""
        return list(self._strings)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number is too long")
