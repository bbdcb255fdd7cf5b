"""Reading FlatBuffers by field number, since a header's few fields are not worth generated code.

The flatbuffers package imports numpy, so it is imported on first use.
"""

from collections.abc import Iterator
from mmap import mmap
from typing import Any


class FlatTable:
    """A table whose fields are numbered in schema order. A union takes two numbers.

    A `kind` is the flatbuffers name for a scalar type, such as "Int64". Damaged input raises
    `struct.error`, `TypeError` or `ValueError`.
    """

    def __init__(self, data: bytes | mmap, pointer: int = 0) -> None:
        from flatbuffers import number_types, table

        self._types: Any = number_types
        self._table = table.Table(data, table.Table(data, 0).Indirect(pointer))

    def number(self, field: int, kind: str) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, getattr(self._types, f"{kind}Flags")))

    def numbers(self, field: int, kind: str) -> list[int]:
        flags = getattr(self._types, f"{kind}Flags")
        return [self._table.Get(flags, at) for at in self._items(field, flags.bytewidth)]

    def text(self, field: int) -> str:
        place = self._items(field, 1)
        return bytes(self._table.Bytes[place.start : place.stop]).decode()

    def table(self, field: int) -> "FlatTable":
        if not (offset := self._table.Offset(4 + 2 * field)):
            raise ValueError("a table is missing")
        return FlatTable(self._table.Bytes, self._table.Pos + offset)

    def tables(self, field: int) -> Iterator["FlatTable"]:
        return (FlatTable(self._table.Bytes, at) for at in self._items(field, 4))

    def item(self, field: int, index: int) -> "FlatTable":
        if not 0 <= index < len(items := self._items(field, 4)):
            raise ValueError("an index is out of range")
        return FlatTable(self._table.Bytes, items[index])

    def _items(self, field: int, size: int) -> range:
        if not (offset := self._table.Offset(4 + 2 * field)):
            return range(0)
        start = self._table.Vector(offset)
        if (end := start + size * self._table.VectorLen(offset)) > len(self._table.Bytes):
            raise ValueError("a list runs past the end")
        return range(start, end, size)
