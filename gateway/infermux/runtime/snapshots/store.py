"""The KV caches of sequences that an engine has processed, kept in memory and then on disk."""

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog

from infermux.core.paths import cache_dir
from infermux.core.placement import SealingKey, SnapshotBudget
from infermux.core.prefixes import common_prefix, is_unstored
from infermux.core.variant import Weights
from infermux.runtime.snapshots import files, sealed
from infermux.system.files import PARTIAL_SUFFIX, anonymous_pages, make_private

# Fewer tokens than this are prefilled about as soon as they are restored.
SHORTEST_SNAPSHOT = 128
# Of two snapshots that differ only in this many last tokens, one is enough.
_IGNORED_TAIL_TOKENS = 32
_MIN_SPILLED_CHECKPOINT_TOKENS = 1024
# A partial file this old has lost its writer.
_ABANDONED_SECONDS = 3600
_COPY_BYTES = 2**22

log = structlog.get_logger()


@dataclass(eq=False)
class Snapshot:
    key: str
    tokens: list[int]
    # The shortest prefix that the state can be rewound to: 0, unless it is sliding or recurrent.
    least: int
    size: int
    # The time of the last use. The state is in memory, on disk, or both.
    used: float
    state: memoryview | None = None
    path: Path | None = None

    def covers(self, tokens: list[int], least: int) -> bool:
        """Return whether this snapshot makes a snapshot of `tokens` redundant."""
        needed = len(tokens) if least else len(tokens) - _IGNORED_TAIL_TOKENS
        return common_prefix(self.tokens, tokens) >= needed and self.least <= least


class Snapshots:
    """The snapshots of all an engine's models. The methods block, and are thread-safe."""

    def __init__(self) -> None:
        self._all: list[Snapshot] = []
        self._budget = SnapshotBudget()
        # Bytes by key, for snapshots that are charged to their model's memory, not to the budget.
        self._reserved: Counter[str] = Counter()
        self._lock = threading.RLock()

    def for_model(
        self, weights: Weights, settings: object, budget: SnapshotBudget, reserved: int = 0
    ) -> "ModelSnapshots":
        """Return one model's snapshots. `settings` is all else that a saved state depends on.

        `reserved` is memory for these alone until `release`. The model's estimate must include it.
        """
        paths = (*weights.files, *filter(None, [weights.projector]))
        facts = [_file_identity(path, immutable=weights.immutable) for path in paths], settings
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        with self._lock:
            self._budget = budget
            if budget.room:
                budget.room.holders.add(self)
            for snapshot in () if budget.disk else self._all:
                snapshot.path = None
            known = {snapshot.path for snapshot in self._all}
            folders = [_folder()]
            if budget.sealing_key:
                folders.append(Path(budget.sealing_key.folder))
            for folder in folders if budget.disk else ():
                for path in set(folder.glob(f"{key}-*{files.SUFFIX}")) - known:
                    self._add_file(key, path)
            self._reserved += Counter({key: reserved})
            self._trim_memory(key, 0)
        enabled = bool(reserved) or budget != SnapshotBudget()
        return ModelSnapshots(self, key, enabled=enabled, reserved=reserved)

    def held(self) -> int:
        """Return the bytes of snapshots in memory, apart from those in reserved memory."""
        return sum(s.size for s in tuple(self._all) if s.state and s.key not in self._reserved)

    def trim(self) -> None:
        with self._lock:
            self._trim_memory("", 0)

    def _memory_limit(self) -> int:
        memory, room = self._budget.memory, self._budget.room
        return min(memory, room.left_for(self)) if room else memory

    def release(self, key: str, reserved: int) -> None:
        with self._lock:
            self._reserved -= Counter({key: reserved})
            self._trim_memory(key, 0)

    def _add_file(self, key: str, path: Path) -> None:
        try:
            secret = self._sealing_key_of(path)
            index = sealed.read_index(path, secret) if secret else files.read_index(path)
            self._all.append(Snapshot(key, *index, path.stat().st_mtime, None, path))
        except (OSError, files.Damaged):
            log.warning("a damaged snapshot was discarded", file=path.name)
            _remove(path)

    def _sealing_key_of(self, path: Path) -> SealingKey | None:
        secret = self._budget.sealing_key
        return secret if secret and path.parent == Path(secret.folder) else None

    def of(self, key: str) -> list[Snapshot]:
        """Return a key's snapshots. Like `read`, this takes no lock, so no save can delay it."""
        return [snapshot for snapshot in tuple(self._all) if snapshot.key == key]

    def save(self, key: str, tokens: list[int], least: int, size: int, fill: files.Fill) -> None:
        with self._lock:
            if twin := next((s for s in self.of(key) if s.covers(tokens, least)), None):
                self.touch(twin)
                return
            new = Snapshot(key, list(tokens), least, size, time.time())
            if size <= self._reserved.get(key, self._memory_limit()):
                self._drop_covered(new)
                self._trim_memory(key, size)
                state = anonymous_pages(size)
                fill(state)
                new.state = state
            elif self._write(new, fill):
                self._drop_covered(new)
            else:
                return
            self._all.append(new)

    def read(self, snapshot: Snapshot) -> tuple[memoryview, Literal["memory", "disk"]] | None:
        self.touch(snapshot)
        if state := snapshot.state:
            return state, "memory"
        try:
            if path := snapshot.path:
                secret = self._sealing_key_of(path)
                return sealed.read_state(path, secret) if secret else files.read_state(path), "disk"
        except (FileNotFoundError, MemoryError):
            pass  # Something else needed the room.
        except (OSError, ValueError, files.Damaged):
            log.warning("a damaged snapshot was discarded", tokens=len(snapshot.tokens))
        self.discard(snapshot)
        return None

    def discard(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._all = [other for other in self._all if other is not snapshot]
            if snapshot.path:
                _remove(snapshot.path)
            snapshot.state = snapshot.path = None

    def flush(self, snapshots: Iterable[Snapshot]) -> None:
        with self._lock:
            for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.used):
                if (state := snapshot.state) and not snapshot.path:
                    self._write(snapshot, functools.partial(_copy, state))

    def touch(self, snapshot: Snapshot) -> None:
        snapshot.used = time.time()
        if path := snapshot.path:
            with contextlib.suppress(OSError):
                os.utime(path)

    def _drop_covered(self, new: Snapshot) -> None:
        for old in self.of(new.key):
            if new.covers(old.tokens, old.least):
                self.discard(old)

    def _trim_memory(self, key: str, needed: int) -> None:
        """Spill snapshots to disk until `needed` bytes are free in the memory that `key` uses."""
        now, min_tokens = time.time(), 0
        if key in self._reserved:
            # A checkpoint is as large for a short prompt as for a long one, and saves far less.
            limit, min_tokens = self._reserved[key], _MIN_SPILLED_CHECKPOINT_TOKENS
            sharing = sorted(self.of(key), key=lambda s: (s.used - now) / len(s.tokens))
        else:
            limit = self._memory_limit()
            sharing = [s for s in self._all if s.key not in self._reserved]
            sharing.sort(key=lambda snapshot: snapshot.used)
        held = [snapshot for snapshot in sharing if snapshot.state]
        while held and sum(snapshot.size for snapshot in held) + needed > limit:
            if len((oldest := held.pop(0)).tokens) >= min_tokens:
                self.flush([oldest])
            oldest.state = None
        self._all = [snapshot for snapshot in self._all if snapshot.state or snapshot.path]

    def _write(self, snapshot: Snapshot, fill: files.Fill) -> bool:
        size = files.size_on_disk(len(snapshot.tokens), snapshot.size)
        secret = self._budget.sealing_key if is_unstored(snapshot.tokens) else None
        if size > self._budget.disk or (is_unstored(snapshot.tokens) and not secret):
            return False
        folder = Path(secret.folder) if secret else _folder()
        path = folder / f"{snapshot.key}-{secrets.token_hex(8)}{files.SUFFIX}"
        try:
            make_private(folder)
            self._trim_disk(folder, size)
            if secret:
                if not (state := snapshot.state):
                    fill(state := sealed.plaintext_buffer(snapshot.size))
                index = files.pack_index(snapshot.tokens, snapshot.least, snapshot.size)
                sealed.write(path, secret, index, state)
            else:
                files.write(path, snapshot.tokens, snapshot.least, snapshot.size, fill)
            os.utime(path, (snapshot.used, snapshot.used))
        except (OSError, MemoryError) as error:
            log.warning("a snapshot was not saved", reason=str(error))
            return False
        snapshot.path = path
        return True

    def _trim_disk(self, folder: Path, needed: int) -> None:
        """Delete the oldest files until `needed` bytes fit. Other processes' files count too."""
        found, abandoned_before = [], time.time() - _ABANDONED_SECONDS
        for path in (*_folder().glob("*"), *sealed.root().glob("*/*")):
            with contextlib.suppress(OSError):
                stat = path.stat()
                if path.suffix == files.SUFFIX:
                    found.append((stat.st_mtime, stat.st_size, path))
                elif path.suffix == PARTIAL_SUFFIX and stat.st_mtime < abandoned_before:
                    path.unlink()
        held = sum(size for _, size, _ in found)
        # Half of what is free is left for downloads, and for everyone else.
        limit = min(self._budget.disk, (shutil.disk_usage(folder).free + held) // 2)
        if needed > limit:
            raise OSError("the disk is nearly full")
        for _, size, path in sorted(found):
            if held + needed > limit:
                held -= size
                _remove(path)
                for snapshot in (s for s in self._all if s.path == path):
                    snapshot.path = None


class ModelSnapshots:
    def __init__(self, store: Snapshots, key: str, *, enabled: bool, reserved: int = 0) -> None:
        self._store, self._key, self.enabled, self._reserved = store, key, enabled, reserved
        self.read, self.discard, self.touch = store.read, store.discard, store.touch

    def all(self) -> Sequence[Snapshot]:
        """Return the snapshots, the most recently used first."""
        there = (s for s in self._store.of(self._key) if s.state or s.path)
        return sorted(there, key=lambda snapshot: -snapshot.used)

    def save(self, tokens: list[int], least: int, size: int, fill: files.Fill) -> None:
        """Keep a state of `size` bytes, which `fill` copies into a buffer, if there is room."""
        if self.enabled and size:
            self._store.save(self._key, tokens, least, size, fill)

    def drop_earlier_turns(self, tokens: list[int], own: int = 0) -> None:
        """If `tokens` were just saved, drop snapshots that have at most `own` other tokens."""
        if (saved := self.all()) and saved[0].tokens == tokens:
            for old in saved[1:]:
                if len(old.tokens) - common_prefix(old.tokens, tokens) <= own:
                    self.discard(old)

    def flush(self) -> None:
        """Write to disk the snapshots that are only in memory. Call this when the model unloads."""
        self._store.flush(self._store.of(self._key))

    def release(self) -> None:
        """Give up the reserved memory. The snapshots in it then count against the budget."""
        self._store.release(self._key, self._reserved)
        self._reserved = 0


def _folder() -> Path:
    return cache_dir("snapshots", f"v{files.VERSION}")


def _file_identity(path: Path, *, immutable: bool) -> tuple[object, ...]:
    """Return facts that change when the file does. A hash would take as long as the prefill."""
    stat = path.stat()
    changed = (stat.st_mtime_ns,) if immutable else (stat.st_mtime_ns, stat.st_ctime_ns)
    return str(path.resolve()), stat.st_size, *changed


def _copy(source: memoryview, target: memoryview) -> None:
    """Copy in chunks, so that other threads can run in between."""
    for at in range(0, len(source), _COPY_BYTES):
        target[at : at + _COPY_BYTES] = source[at : at + _COPY_BYTES]


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
