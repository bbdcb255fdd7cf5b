"""Comparing the files that a source uses with those that the hub has now. All of it blocks."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from infermux.core.errors import InvalidModel
from infermux.weights.formats.finder import Formats, ModelFinder
from infermux.weights.formats.types import Selection
from infermux.weights.sources import hub, previews, selecting
from infermux.weights.sources.retries import retry_if_rate_limited
from infermux.weights.sources.source import HubSource

_MAX_TITLES = 10


class ChangedFile(Struct, frozen=True):
    name: str
    change: Literal["added", "changed", "removed"]
    size: int


class Difference(Struct, frozen=True):
    old_commit: str
    new_commit: str
    # Empty if the repository has changed only in files that the model does not use.
    files: list[ChangedFile] = []
    # The titles of the latest commits since the old one, newest first.
    titles: list[str] = []


def difference(source: HubSource, formats: Iterable[str], known: Formats) -> Difference | None:
    """Compare the first of `formats` that is in the cache. Return None if none of them is."""
    for name in formats:
        finder, cached = ModelFinder({name}, known), None
        with contextlib.suppress(InvalidModel):
            cached = hub.find_cached(source, finder)
        if cached:
            with hub.explained_errors(source):
                return _compare(source, finder, cached[0].name, cached[1])
    return None


def _compare(source: HubSource, finder: ModelFinder, commit: str, used: Selection) -> Difference:
    from huggingface_hub import HfApi, get_cached_repo_tree

    info = retry_if_rate_limited(lambda: HfApi().repo_info(source.repo, revision=source.revision))
    if (latest := str(info.sha)) == commit:
        return Difference(commit, latest)
    old = {file.path: file for file in get_cached_repo_tree(source.repo, revision=commit)}
    new = {file.path: file for file in hub.list_files(structs.replace(source, revision=latest))}
    sizes = previews.without_rejects(source, {name: file.size for name, file in new.items()})
    chosen = selecting.select(source, finder, sizes)
    # A model's index may name files that their names alone would not select.
    before = {*used.large_files, *used.side_files} & old.keys()
    after = {*chosen.large_files, *chosen.side_files, *before} & new.keys()
    files = [ChangedFile(name, "removed", old[name].size) for name in before - after]
    for name in after:
        if name not in old or old[name].blob_id != new[name].blob_id:
            files.append(ChangedFile(name, "changed" if name in old else "added", new[name].size))
    files.sort(key=lambda file: file.name)
    return Difference(commit, latest, files, _titles(source, commit, latest) if files else [])


def _titles(source: HubSource, old_commit: str, new_commit: str) -> list[str]:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    try:
        commits = HfApi().list_repo_commits(source.repo, revision=new_commit)
    except HfHubHTTPError:
        # A mirror may serve files, but no history.
        return []
    since = itertools.takewhile(lambda commit: commit.commit_id != old_commit, commits)
    return [commit.title for commit in itertools.islice(since, _MAX_TITLES)]
