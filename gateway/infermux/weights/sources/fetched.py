"""Recording which files infermux downloaded into the hub cache, which other programs share."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from infermux.core.json_store import JsonStore
from infermux.core.paths import state_dir

VERSION = 1


class Fetched(Struct, frozen=True):
    repo: str
    # The size and mtime (in ns) show whether another program has since replaced the file.
    size: int
    modified: int


def _store() -> JsonStore[Fetched]:
    return JsonStore(state_dir("fetched.json"), VERSION, "files", Fetched)


def _describe(repo: str, file: Path) -> Fetched:
    stat = file.stat()
    return Fetched(repo, stat.st_size, stat.st_mtime_ns)


def note_fetched(repo: str, files: Iterable[Path]) -> None:
    for file in files:
        _store().put(str(file), _describe(repo, file))


def fetched_files() -> dict[Path, Fetched]:
    """Return the recorded files that still exist unchanged, by their paths in a snapshot."""
    found = {}
    for name, recorded in _store().entries.items():
        with contextlib.suppress(OSError):
            if _describe(recorded.repo, Path(name)) == recorded:
                found[Path(name)] = recorded
    return found


def delete_fetched(file: Path) -> None:
    """Delete a snapshot's file, and its blob unless another revision links to that."""
    repo = next(folder for folder in file.parents if folder.name.startswith("models--"))
    blob = repo / "blobs" / file.readlink().name if file.is_symlink() else None
    real = file.resolve()
    file.unlink()
    if blob and not any(other.resolve() == real for other in (repo / "snapshots").rglob("*")):
        blob.unlink(missing_ok=True)
