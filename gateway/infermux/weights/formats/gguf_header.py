"""Reading and validating a GGUF header.

Engines trust these files, and a truncated one kills the process. The gguf package's reader takes
seconds on a large vocabulary, so this one skips large arrays until they are asked for.
"""

import functools
import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from infermux.core.errors import InvalidModel
from infermux.core.units import format_size
from infermux.system.files import edition_of

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_STRING_BYTES = 2**26
_MAX_ARRAY_LENGTH = 2**22
_MAX_ENTRIES = 2**17
_MAX_EAGER_ARRAY_LENGTH = 1024


class Tensor(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    type: str
    size: int


class _LargeArray(Struct, frozen=True):
    offset: int


class GgufHeader(Struct, frozen=True):
    path: Path
    fields: dict[str, Any]
    tensors: tuple[Tensor, ...]

    @property
    def architecture(self) -> str:
        return str(self.fields.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a field's value. `{arch}` in the key stands for the architecture."""
        value = self.fields.get(key.replace("{arch}", self.architecture), default)
        if not isinstance(value, _LargeArray):
            return value
        with self.path.open("rb") as file:
            file.seek(value.offset)
            return _Reader(file).array(whole=True)


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.file.read(struct.calcsize(layout)))

    def count(self, code: str, limit: int) -> int:
        value: int = self.numbers(code)[0]
        if value > limit:
            raise ValueError(f"a count of {value} at byte {self.file.tell()}")
        return value

    def string(self) -> str:
        length = self.count("Q", _MAX_STRING_BYTES)
        data = self.file.read(length)
        if len(data) < length:
            raise struct.error
        return data.decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            return self.array(whole=False)
        return self.string() if kind == _STRING else self.numbers(_struct_code(kind))[0]

    def array(self, *, whole: bool) -> list[Any] | _LargeArray:
        start = self.file.tell()
        (kind,) = self.numbers("I")
        length = self.count("Q", _MAX_ARRAY_LENGTH)
        if whole or length <= _MAX_EAGER_ARRAY_LENGTH:
            if kind == _STRING:
                return [self.string() for _ in range(length)]
            return list(self.numbers(_struct_code(kind), length))
        if kind == _STRING:
            read, seek, unpack = self.file.read, self.file.seek, struct.Struct("<Q").unpack
            for _ in range(length):
                seek(unpack(read(8))[0], os.SEEK_CUR)
        else:
            self.file.seek(length * struct.calcsize("<" + _struct_code(kind)), os.SEEK_CUR)
        return _LargeArray(start)


def _struct_code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"a value of unknown type {kind}")
    return _SCALARS[kind]


def read_header(path: Path) -> GgufHeader:
    """Read one file's header, and check that the file is long enough for all its tensors."""
    return _read_header(path, edition_of(path))


@functools.lru_cache(maxsize=16)
def _read_header(path: Path, edition: tuple[int, ...]) -> GgufHeader:
    remedy = "Download or copy it again."
    with path.open("rb") as file:
        if file.read(4) != MAGIC:
            raise InvalidModel(f"{path} is not a GGUF file.", remedy)
        try:
            header, end = _parse(path, _Reader(file))
        except struct.error:
            raise InvalidModel(f"{path} is truncated: it ends inside its header.", remedy) from None
        except (ValueError, OverflowError, OSError) as error:
            raise InvalidModel(f"{path} is damaged: its header has {error}.", remedy) from None
        size = os.fstat(file.fileno()).st_size
    if size < end:
        raise InvalidModel(
            f"{path} is truncated: it has {format_size(size)} and lacks the last "
            f"{format_size(end - size)}.",
            remedy,
        )
    return header


def _parse(path: Path, reader: _Reader) -> tuple[GgufHeader, int]:
    """Parse what follows the magic. Returns the header, and the file size that it implies."""
    from gguf.constants import GGML_QUANT_SIZES

    sizes = {int(kind): (kind.name, *size) for kind, size in GGML_QUANT_SIZES.items()}
    if (version := reader.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"version {version}, where 2 and 3 can be read")
    tensor_count, field_count = (reader.count("Q", _MAX_ENTRIES) for _ in range(2))
    fields = {reader.string(): reader.value() for _ in range(field_count)}
    alignment = fields.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError("an alignment that is not a power of two")
    tensors, data_size = [], 0
    for _ in range(tensor_count):
        name = reader.string()
        shape = reader.numbers("Q", reader.count("I", 4))
        (kind,), (offset,) = reader.numbers("I"), reader.numbers("Q")
        # A type newer than the gguf package is for the engine to accept or refuse.
        type_name, block, block_size = sizes.get(kind, (f"type {kind}", 1, 0))
        tensors.append(Tensor(name, shape, type_name, math.prod(shape) // block * block_size))
        data_size = max(data_size, offset + tensors[-1].size)
    end = reader.file.tell()
    if tensors:
        end += -end % alignment + data_size
    return GgufHeader(path, fields, tuple(tensors)), end


def has_whole_header(path: Path) -> bool:
    """Whether enough of a partial file is there to read its header, or to see it is damaged."""
    with path.open("rb") as file:
        try:
            if file.read(4) == MAGIC:
                _parse(path, _Reader(file))
        except struct.error:
            return False
        except (ValueError, OverflowError, OSError):
            return True
        return file.tell() <= os.fstat(file.fileno()).st_size
