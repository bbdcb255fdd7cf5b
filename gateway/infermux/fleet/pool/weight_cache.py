"""The blocks of weights that borrowers have sent, kept on the lender's disk for their next load.

llama.cpp's RPC server has a cache of its own, which is not used. That one never shrinks, holds
only tensors above 10 MiB, and takes a file that a kill has cut short for the whole tensor.
"""

import contextlib
import hashlib
import os
import shutil
import threading
from pathlib import Path

from infermux.core.paths import cache_dir
from infermux.system import files

# The cache never takes the last of a disk.
_MIN_FREE_BYTES = 2 * 2**30


class WeightCache:
    """Each file is named for its SHA-256, and is checked as it is read. The methods block."""

    def __init__(self) -> None:
        self.budget = 0
        self._folder = cache_dir("lent-weights", "v1")
        # Each file's size by its name, the least recently used first. None until the first use.
        self._sizes: dict[str, int] | None = None
        self._total_bytes = 0
        self._lock = threading.Lock()

    def read(self, sha256: str) -> bytes | None:
        file = self._folder / sha256
        try:
            data = file.read_bytes()
            os.utime(file)
        except OSError:
            data = b""
        is_whole = hashlib.sha256(data).hexdigest() == sha256
        with self._lock, contextlib.suppress(OSError):
            if is_whole:
                self._note_use(sha256, len(data))
            else:
                self._delete(sha256)
        return data if is_whole else None

    def store(self, data: bytes, in_use: set[str]) -> None:
        """Keep a block if there is room. The blocks of the same load, `in_use`, are not evicted.

        So a model that is larger than the budget still finds its first blocks here next time.
        """
        name = hashlib.sha256(data).hexdigest()
        with self._lock, contextlib.suppress(OSError):
            files.make_private(self._folder)
            self._evict(self.budget - len(data), in_use)
            has_disk = shutil.disk_usage(self._folder).free > _MIN_FREE_BYTES
            if has_disk and self._total_bytes + len(data) <= self.budget:
                with files.atomic_write(self._folder / name, private=True) as partial:
                    partial.write_bytes(data)
                self._note_use(name, len(data))

    def trim(self) -> None:
        """Delete what is over the budget, which may have been lowered."""
        with self._lock, contextlib.suppress(OSError):
            self._evict(self.budget, set())

    def _evict(self, most_bytes: int, in_use: set[str]) -> None:
        sizes = self._index()
        while sizes and self._total_bytes > most_bytes:
            if (oldest := next(iter(sizes))) in in_use:
                return
            self._delete(oldest)

    def _delete(self, name: str) -> None:
        size = self._index().pop(name, 0)
        self._total_bytes -= size
        (self._folder / name).unlink(missing_ok=True)

    def _note_use(self, name: str, size: int) -> None:
        sizes = self._index()
        self._total_bytes += size - sizes.pop(name, 0)
        sizes[name] = size

    def _index(self) -> dict[str, int]:
        if self._sizes is None:
            found: dict[Path, os.stat_result] = {}
            for file in self._folder.glob("*"):
                with contextlib.suppress(OSError):
                    found[file] = file.stat()
            by_age = sorted(found, key=lambda file: found[file].st_mtime_ns)
            self._sizes = {file.name: found[file].st_size for file in by_age}
            self._total_bytes = sum(self._sizes.values())
        return self._sizes
