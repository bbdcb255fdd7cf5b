"""A versioned JSON file of entries, which several gateways and commands may share."""

import hashlib
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import structlog

from infermux.system import files

T = TypeVar("T")

log = structlog.get_logger()


def hash_key(text: str) -> str:
    """Make an entry's key. Stored files depend on this exact hash."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class JsonStore(Generic[T]):
    """The file is `{"version": N, FIELD: {key: entry}}`. The methods block."""

    def __init__(self, path: Path, version: int, field: str, entry: type[T]) -> None:
        self._path, self._version, self._field = path, version, field
        self._kind: Any = dict[str, entry]  # type: ignore[valid-type]
        self._writable = True
        self.entries = self._read()

    def put(self, key: str, entry: T) -> bool:
        """Add an entry, and return whether the file was saved."""
        self.entries = self.entries | self._read() | {key: entry}
        if not self._writable:
            return False
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with files.atomic_write(self._path) as partial:
                whole = {"version": self._version, self._field: self.entries}
                partial.write_bytes(msgspec.json.encode(whole))
        except OSError as error:
            log.warning("a file was not saved", file=str(self._path), reason=str(error))
            return False
        return True

    def _read(self) -> dict[str, T]:
        try:
            raw = msgspec.json.decode(self._path.read_bytes(), type=dict[str, object])
            if isinstance(version := raw.get("version"), int) and version > self._version:
                # A later release wrote the file, so leave it untouched.
                self._writable = False
                return {}
            entries: dict[str, T] = msgspec.convert(raw.get(self._field), self._kind)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            log.warning("a file cannot be read", file=str(self._path), reason=str(error))
            return {}
        return entries
