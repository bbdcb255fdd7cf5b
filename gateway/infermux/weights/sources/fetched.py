"""The files that infermux itself put in the hub cache, which other programs share."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from infermux.core.json_store import JsonStore
from infermux.core.paths import state_dir

VERSION = 1


class Fetched(Struct, frozen=True):
    repo: str
    # With these, a file that another program has fetched again is not taken for ours.
    size: int
    modified: int


def _store() -> JsonStore[Fetched]:
    return JsonStore(state_dir("fetched.json"), VERSION, "files", Fetched)


def _facts(repo: str, file: Path) -> Fetched:
    return Fetched(repo, (stat := file.stat()).st_size, stat.st_mtime_ns)


def note_fetched(repo: str, files: Iterable[Path]) -> None:
    for file in files:
        _store().put(str(file), _facts(repo, file))


def fetched_files() -> dict[Path, Fetched]:
    """Those that are still there, by their paths in a snapshot."""
    found = {}
    for name, then in _store().entries.items():
        with contextlib.suppress(OSError):
            if _facts(then.repo, Path(name)) == then:
                found[Path(name)] = then
    return found


def delete_fetched(file: Path) -> None:
    """Its blob goes too, unless another revision has the same one."""
    repo = next(folder for folder in file.parents if folder.name.startswith("models--"))
    blob, real = (
        repo / "blobs" / file.readlink().name if file.is_symlink() else None,
        file.resolve(),
    )
    file.unlink()
    if blob and not any(other.resolve() == real for other in (repo / "snapshots").rglob("*")):
        blob.unlink(missing_ok=True)
