"""Remembering which commit of a hub repository each source uses.

The hub cache has one `main` for a repository, which any download from it moves. Without this
record, a model would change whenever some program fetched another file of its repository.
"""

import re
from pathlib import Path

from infermux.core.errors import DiskError
from infermux.core.json_store import JsonStore, hash_key
from infermux.core.paths import state_dir
from infermux.weights.sources.source import HubSource

VERSION = 1
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def commit_of(path: Path) -> str | None:
    """Return the commit of the snapshot that a path is in, or None if it is in none."""
    folders = (one for one in (path, *path.parents) if one.parent.name == "snapshots")
    return next((folder.name for folder in folders if is_commit(folder.name)), None)


def commits_in_use(source: HubSource) -> list[str]:
    """List them, best first. A later one holds files that an earlier one lacks."""
    return _store(source).entries.get(source.repo, [])


def note_in_use(source: HubSource, commit: str | None) -> None:
    if commit and not is_commit(source.revision) and commit not in commits_in_use(source):
        _store(source).put(source.repo, [*commits_in_use(source), commit])


def switch(source: HubSource, commit: str) -> None:
    if not _store(source).put(source.repo, [commit]):
        raise DiskError(f"{state_dir('revisions')} cannot be written.", "Make room, and retry.")


def _store(source: HubSource) -> JsonStore[list[str]]:
    """Each source has a file of its own, so that two downloads never write the same one."""
    name = hash_key(repr((source.repo, (source.tag or "").upper(), source.revision, source.path)))
    return JsonStore(state_dir("revisions", f"{name}.json"), VERSION, "commits", list[str])
