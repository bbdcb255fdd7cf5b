"""A snapshot on disk: a header, an index with the tokens as 64-bit integers, and the state."""

import contextlib
import mmap
import os
import struct
import traceback
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from infermux.system.files import atomic_write, reserve

VERSION = 1
SUFFIX = ".state"
_MAGIC = b"IMXSTATE"
# The magic, the version, the index's checksum and the state's checksum.
_HEADER = struct.Struct("<8sIII")
# The start of the index: the number of tokens, `Snapshot.least`, and the state's size.
_SIZES = struct.Struct("<QQQ")

# A callback that copies the state into a buffer of its size.
Fill = Callable[[memoryview], object]


class Damaged(Exception):
    """The file is not a whole snapshot of this version."""


class Index(NamedTuple):
    tokens: list[int]
    min_prefix: int
    state_bytes: int


def pack_index(tokens: list[int], min_prefix: int, size: int) -> bytes:
    return _SIZES.pack(len(tokens), min_prefix, size) + array("q", tokens).tobytes()


def unpack_index(packed: bytes) -> Index:
    _, min_prefix, size = _SIZES.unpack_from(packed)
    return Index(array("q", packed[_SIZES.size :]).tolist(), min_prefix, size)


def size_on_disk(tokens: int, size: int) -> int:
    return _HEADER.size + _SIZES.size + 8 * tokens + size


def write(path: Path, tokens: list[int], min_prefix: int, size: int, fill: Fill) -> None:
    """Write a snapshot. The state goes straight into mapped pages, so it needs no buffer."""
    # The file is closed before it is moved, since Windows cannot move one that is open or mapped.
    with atomic_write(path, private=True) as partial, partial.open("r+b") as file:
        try:
            _fill_pages(file.fileno(), pack_index(tokens, min_prefix, size), size, fill)
        except BaseException as error:
            # The traceback's frames would keep the pages mapped.
            traceback.clear_frames(error.__traceback__)
            raise


def _fill_pages(descriptor: int, index: bytes, size: int, fill: Fill) -> None:
    reserve(descriptor, total := _HEADER.size + len(index) + size)
    pages = memoryview(mmap.mmap(descriptor, total))
    fill(state := pages[total - size :])
    header = _HEADER.pack(_MAGIC, VERSION, zlib.crc32(index), zlib.crc32(state))
    pages[: total - size] = header + index


def read_index(path: Path) -> Index:
    with path.open("rb") as file, contextlib.suppress(struct.error):
        magic, version, checksum, _ = _HEADER.unpack(file.read(_HEADER.size))
        count, _, size = _SIZES.unpack(index := file.read(_SIZES.size))
        whole = os.fstat(file.fileno()).st_size == size_on_disk(count, size)
        if (magic, version, whole) == (_MAGIC, VERSION, True):
            index += file.read(8 * count)
            if zlib.crc32(index) == checksum:
                return unpack_index(index)
    raise Damaged


def read_state(path: Path) -> memoryview:
    """Map a snapshot's state. That is safe, since no snapshot is ever rewritten in place."""
    size = read_index(path).state_bytes
    with path.open("rb") as file:
        pages = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    state = pages[len(pages) - size :]
    if zlib.crc32(state) != _HEADER.unpack_from(pages)[-1]:
        raise Damaged
    return state
