"""Memory footprints that have been measured, kept between runs."""

import hashlib
import tempfile
from pathlib import Path

import msgspec
import structlog

from infermux.catalog import Resolved
from infermux.scheduling.state import Shape

VERSION = 1

log = structlog.get_logger()


class _File(msgspec.Struct):
    version: int
    # Bytes, without the context, by variant key and then by kind of device.
    sizes: dict[str, dict[str, int]]


def variant_key(resolved: Resolved, shape: Shape) -> str:
    """Changes with anything that changes the footprint, but for the context, which is linear."""
    variant = resolved.variant
    files = variant.weights.files if variant.weights else ()
    facts = (shape.engine, variant.source, [str(f) for f in files], shape.slots, shape.memory.fixed)
    hosting = type(resolved.engine).__name__, variant.python, variant.task, shape.memory.host
    return hashlib.sha256(repr((facts, hosting, variant.options)).encode()).hexdigest()[:32]


class Measurements:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writable = True
        self._sizes = self._read()

    def recall(self, key: str) -> dict[str, int]:
        return dict(self._sizes.get(key, {}))

    def remember(self, key: str, sizes: dict[str, int]) -> None:
        """Blocks. The file is read again first, since other gateways may share it."""
        self._sizes = self._sizes | self._read() | {key: sizes}
        if not self._writable:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                partial = Path(folder, self._path.name)
                partial.write_bytes(msgspec.json.encode(_File(VERSION, self._sizes)))
                partial.replace(self._path)
        except OSError as error:
            log.warning("measurements were not saved", reason=str(error))

    def _read(self) -> dict[str, dict[str, int]]:
        try:
            raw = msgspec.json.decode(self._path.read_bytes(), type=dict[str, object])
            if isinstance(version := raw.get("version"), int) and version > VERSION:
                # A later release wrote it, and must find it as it was.
                self._writable = False
                return {}
            return msgspec.convert(raw, _File).sizes
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            log.warning("measurements cannot be read, and will be made again", reason=str(error))
            return {}
