"""A snapshot on disk: a header, its tokens as 64-bit integers, and then the engine's state."""

import contextlib
import mmap
import os
import struct
import traceback
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path

from infermux.system.files import atomic_write, reserve

VERSION = 1
SUFFIX = ".state"
_MAGIC = b"IMXSTATE"
# The magic, the version, the two checksums, and then what the first checksum covers along with the
# tokens: their number, the shortest usable prefix, and the state's size.
_HEAD, _SIZES = struct.Struct("<8sIII"), struct.Struct("<QQQ")
_TOKENS_AT = _HEAD.size + _SIZES.size

# Copies the state into a buffer of its size.
Fill = Callable[[memoryview], object]


class Damaged(Exception):
    """The file is not a whole snapshot of this version."""


def size_on_disk(tokens: int, size: int) -> int:
    return _TOKENS_AT + 8 * tokens + size


def write(path: Path, tokens: list[int], least: int, size: int, fill: Fill) -> None:
    """The state goes straight into the file's pages, so a large one takes no memory of ours."""
    # The file is closed before it is moved, since Windows cannot move one that is open or mapped.
    with atomic_write(path, private=True) as partial, partial.open("r+b") as file:
        try:
            _fill_pages(file.fileno(), tokens, least, size, fill)
        except BaseException as error:
            # The traceback's frames would keep the pages mapped.
            traceback.clear_frames(error.__traceback__)
            raise


def _fill_pages(descriptor: int, tokens: list[int], least: int, size: int, fill: Fill) -> None:
    index = _SIZES.pack(len(tokens), least, size) + array("q", tokens).tobytes()
    reserve(descriptor, total := size_on_disk(len(tokens), size))
    pages = memoryview(mmap.mmap(descriptor, total))
    fill(state := pages[total - size :])
    head = _HEAD.pack(_MAGIC, VERSION, zlib.crc32(index), zlib.crc32(state))
    pages[: total - size] = head + index


def read_index(path: Path) -> tuple[list[int], int, int]:
    """Its tokens, the shortest usable prefix, and its state's size."""
    with path.open("rb") as file, contextlib.suppress(struct.error):
        magic, version, checksum, _ = _HEAD.unpack(file.read(_HEAD.size))
        count, least, size = _SIZES.unpack(index := file.read(_SIZES.size))
        whole = os.fstat(file.fileno()).st_size == size_on_disk(count, size)
        if (magic, version, whole) == (_MAGIC, VERSION, True):
            tokens = file.read(8 * count)
            if zlib.crc32(index + tokens) == checksum:
                return array("q", tokens).tolist(), least, size
    raise Damaged


def read_state(path: Path) -> memoryview:
    """Mapping it is safe, since no snapshot is ever rewritten in place."""
    *_, size = read_index(path)
    with path.open("rb") as file:
        pages = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    state = pages[len(pages) - size :]
    if zlib.crc32(state) != _HEAD.unpack_from(pages)[-1]:
        raise Damaged
    return state
