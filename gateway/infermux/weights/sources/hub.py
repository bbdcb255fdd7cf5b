"""Fetching from the Hugging Face hub, into its standard cache."""

import contextlib
import functools
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import httpx2
from msgspec import structs

from infermux.core.errors import DownloadFailed, InfermuxError, InvalidModel, quote
from infermux.core.variant import Weights
from infermux.system.files import replace
from infermux.weights.disk import disk_errors, require_space
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.formats.types import Selection
from infermux.weights.sources import blobs, previews, revisions, selecting
from infermux.weights.sources.fetched import fetched_files, note_fetched
from infermux.weights.sources.progress import ProgressTracker, redraw_interval_seconds
from infermux.weights.sources.proxies import ProxyRouter, UnusableProxy
from infermux.weights.sources.retries import http_status, retry_if_rate_limited
from infermux.weights.sources.source import HubSource

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils._http import hf_request_event_hook

# huggingface_hub's default client, with our proxy handling. The hook enforces HF_HUB_OFFLINE.
hub.set_client_factory(
    lambda: httpx2.Client(
        transport=cast(httpx2.BaseTransport, ProxyRouter(httpx2)),
        event_hooks={"request": [hf_request_event_hook]},
        follow_redirects=True,
        timeout=None,
    )
)

# How the description of huggingface_hub's progress bar for bytes written to disk begins.
_DISK_BAR_PREFIX = "Reconstruct"


def cached_weights(source: HubSource, finder: ModelFinder) -> Weights | None:
    """Return the model if the cache has all of its files. Uses no network."""
    if not (found := find_cached(source, finder)):
        return None
    revisions.note_in_use(source, revisions.commit_of(found[0]))
    return selecting.checked(source, finder, *found)


def find_cached(source: HubSource, finder: ModelFinder) -> tuple[Path, Selection] | None:
    """Return a snapshot that has all of the model's files, and those files."""
    for revision in (*revisions.commits_in_use(source), source.revision):
        exact = structs.replace(source, revision=revision)
        if (folder := _snapshot(exact)) and (selection := _select_from_cached_tree(exact, finder)):
            needed = {*selection.large_files, *selection.side_files} - {selection.mtp_head}
            if all((folder / name).is_file() for name in needed):
                return folder, selection
    return None


def _select_from_cached_tree(source: HubSource, finder: ModelFinder) -> Selection | None:
    """Select the model's files from the repository's cached file list, if there is one."""
    try:
        tree = hub.get_cached_repo_tree(source.repo, revision=source.revision)
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return None
    sizes = previews.without_rejects(source, {file.path: file.size for file in tree})
    if source.path and not selecting.is_listed(source.path, sizes):
        # The file may have been added to the repository since its list was cached.
        return None
    return _select(source, finder, sizes)


def _select(source: HubSource, finder: ModelFinder, sizes: dict[str, int]) -> Selection:
    """Select the model's files, using its config and index if those are in the cache."""
    found = selecting.select(source, finder, sizes)
    if _has_config(source, found):
        return selecting.select(source, finder, sizes, _snapshot(source))
    return found


def _has_config(source: HubSource, selection: Selection) -> bool:
    return f"{selecting.folder_of(source, selection)}config.json" in selection.side_files


def download(
    source: HubSource,
    finder: ModelFinder,
    check_side_files: Callable[[Path], object],
    progress: ProgressTracker,
    check_preview: Callable[[previews.Preview], object] | None = None,
    *,
    is_dry_run: bool = False,
) -> Weights:
    """Download the files that the model needs, and no others.

    Either callback may raise to stop it. `check_preview` runs before anything is downloaded.
    `check_side_files` gets a safetensors model's folder, once that has all but the weights. In a
    dry run, which `check_preview` is to stop, it first gets a temporary one.
    """
    try:
        with disk_errors(Path(constants.HF_HUB_CACHE)):
            repo = _Repository(source, progress)
            selection = previews.select_by_headers(
                source,
                finder,
                repo.sizes,
                repo.blob_paths,
                check_preview,
                check_side_files if is_dry_run else None,
            )
            return _download_selection(repo, finder, selection, check_side_files)
    except UnusableProxy:
        if found := _cached_by_others(source, finder):
            return found
        raise
    except InfermuxError:
        raise
    except Exception as error:
        # huggingface_hub's network errors share no base class.
        if found := _cached_by_others(source, finder):
            return found
        raise _explain(source, error) from error


@contextlib.contextmanager
def explained_errors(source: HubSource | None) -> Iterator[None]:
    """Give a cause and a remedy to a failure to ask the hub, about a source or in general."""
    try:
        yield
    except InfermuxError:
        raise
    except Exception as error:
        if source:
            raise _explain(source, error) from error
        cause = f"The hub could not be asked: {quote(str(error) or type(error).__name__)}."
        raise DownloadFailed(cause, "Check the network, and retry.") from error


def list_files(source: HubSource) -> list[hub.RepoFile]:
    list_tree = functools.partial(hub.HfApi().list_repo_tree, revision=source.revision)
    tree = retry_if_rate_limited(lambda: list(list_tree(source.repo, recursive=True)))
    return [file for file in tree if isinstance(file, hub.RepoFile)]


class _Repository:
    """Lists a repository's files on the hub, and downloads them into the cache."""

    def __init__(self, source: HubSource, progress: ProgressTracker) -> None:
        self.source, self._progress = source, progress
        files = list_files(source)
        self.sizes = {file.path: file.size for file in files}
        self._lfs = {file.path: file.lfs for file in files if file.lfs}
        # The files that `blobs` downloads. huggingface_hub downloads the rest.
        self.blob_paths = {
            name: _repo_folder(source) / "blobs" / lfs.sha256
            for name, lfs in self._lfs.items()
            if blobs.is_digest(lfs.sha256) and lfs.size < blobs.MAX_HTTP_BYTES
        }

    def fetch(self, names: Sequence[str], *, are_weights: bool) -> Path:
        """Download those of `names` that the cache lacks, and return the snapshot's folder."""
        source, progress = self.source, self._progress
        progress.check()
        cached = _snapshot(source)
        missing = [name for name in names if not (cached and (cached / name).is_file())]
        large = {name: self.blob_paths[name] for name in missing if name in self.blob_paths}
        # A blob that is there is another program's, unless we fetched it for an older commit.
        ours = {file.resolve() for file in fetched_files()}
        theirs = {n for n, blob in large.items() if blob.exists() and blob.resolve() not in ours}
        new = [name for name in missing if name not in theirs]
        progress.total = sum(self.sizes.get(name, 0) for name in missing)
        progress.done = sum(map(blobs.fetched_bytes, large.values()))
        require_space(Path(constants.HF_HUB_CACHE), progress.total - progress.done)
        if large:
            self._fetch_blobs(large, show_bar=are_weights)
        folder = self._fill_snapshot(names, large, show_bar=are_weights and bool(missing))
        for name in (set(missing) - set(large)).intersection(self._lfs):
            if blobs.sha256_of(folder / name) != self._lfs[name].sha256:
                drop_damaged(source)
                (folder / name).unlink(missing_ok=True)
                raise blobs.damaged_download(name)
        if are_weights:
            note_fetched(source.repo, (folder / name for name in new))
        return folder

    def _fetch_blobs(self, large: dict[str, Path], *, show_bar: bool) -> None:
        source, progress = self.source, self._progress
        counts = {"initial": progress.done, "total": progress.total, "unit_scale": True}
        bar_class = _progress_bar_class(source.repo, progress, shown=show_bar)
        with bar_class(desc=_DISK_BAR_PREFIX, unit="B", **counts) as bar:
            for name, blob in large.items():
                url = hub.hf_hub_url(source.repo, name, revision=source.revision)
                blobs.fetch_blob(url, blob, self.sizes[name], bar.update, progress)

    def _fill_snapshot(
        self, names: Sequence[str], large: dict[str, Path], *, show_bar: bool
    ) -> Path:
        """Have huggingface_hub link the `large` blobs into the snapshot, and download the rest."""
        source = self.source
        has_symlinks = are_symlinks_supported(_repo_folder(source))
        bar_class = _progress_bar_class(source.repo, self._progress, shown=show_bar and not large)
        snapshot_download = functools.partial(
            hub.snapshot_download,
            source.repo,
            revision=source.revision,
            # Without symlinks, one thread may move a blob that another must copy for an equal file.
            max_workers=8 if has_symlinks else 1,
            tqdm_class=bar_class,
        )

        def snapshot_with(patterns: list[str]) -> Path:
            folder = retry_if_rate_limited(lambda: snapshot_download(allow_patterns=patterns))
            return Path(str(folder))

        if large and not has_symlinks:
            _move_into_snapshot(large, snapshot_with([]))
        return snapshot_with([glob.escape(name) for name in names])


def _download_selection(
    repo: _Repository,
    finder: ModelFinder,
    selection: Selection,
    check_side_files: Callable[[Path], object],
) -> Weights:
    """Download the side files first, because the config and the index may change the selection."""
    source = repo.source
    if side_files := selection.side_files:
        folder = repo.fetch(side_files, are_weights=False)
        if _has_config(source, selection):
            selection = _select(source, finder, repo.sizes)
            if rest := sorted(set(selection.side_files) - set(side_files)):
                repo.fetch(rest, are_weights=False)
        if selection.format == "safetensors":
            check_side_files(folder / selecting.folder_of(source, selection))
    folder = repo.fetch(selection.large_files, are_weights=True)
    revisions.note_in_use(source, revisions.commit_of(folder))
    return selecting.checked(source, finder, folder, selection)


def _move_into_snapshot(blob_paths: dict[str, Path], snapshot: Path) -> None:
    """Move blobs into a snapshot. Without symlinks, huggingface_hub would keep two copies."""
    for name, blob in blob_paths.items():
        target = snapshot / name
        if target.resolve().is_relative_to(snapshot.resolve()) and blob.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            replace(blob, target)


def _progress_bar_class(label: str, progress: ProgressTracker, *, shown: bool) -> type:
    """Create a tqdm class that shows only the disk bar, of the three that huggingface_hub draws."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # Otherwise each of these classes starts a monitor thread that never ends.
        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            self._is_disk_bar = str(options.get("desc")).startswith(_DISK_BAR_PREFIX)
            hidden = not (shown and self._is_disk_bar) or constants.HF_HUB_DISABLE_PROGRESS_BARS
            options |= {"desc": f"Downloading {label}", "bar_format": None}
            options |= {"mininterval": redraw_interval_seconds(), "disable": bool(hidden)}
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> bool | None:
            if self._is_disk_bar:
                progress.done += int(n or 0)
            progress.check()
            return super().update(n)

        def set_description(self, *_: object, **__: object) -> None:
            # huggingface_hub renames the bar when it is done, and never closes it.
            self.close()

        def set_postfix_str(self, *_: object, **__: object) -> None:
            pass

    return Bar


def cached_repos() -> list[tuple[str, Path]]:
    """List the id and snapshot folder of each repository whose main branch is cached."""
    names = (
        folder.name.split("--", 2) for folder in Path(constants.HF_HUB_CACHE).glob("models--*--*")
    )
    repos = sorted(f"{org}/{name}" for _, org, name in names)
    return [(repo, folder) for repo in repos if (folder := _snapshot(HubSource(repo)))]


def drop_damaged(source: HubSource) -> list[str]:
    """Delete the cached files whose SHA-256 is wrong, and return their names."""
    commits, damaged = (*revisions.commits_in_use(source), source.revision), []
    folders = {_snapshot(structs.replace(source, revision=commit)) for commit in commits}
    for file in (file for folder in folders if folder for file in folder.rglob("*")):
        name = file.readlink().name if file.is_symlink() and file.is_file() else ""
        if blobs.is_digest(name) and blobs.sha256_of(file) != name:
            for path in (file.resolve(), _repo_folder(source) / "blobs" / name, file):
                path.unlink(missing_ok=True)
            damaged.append(file.name)
    return damaged


def _repo_folder(source: HubSource) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{source.repo.replace('/', '--')}"


def _snapshot(source: HubSource) -> Path | None:
    repo = _repo_folder(source)
    commit = source.revision or "main"
    if (ref := repo / "refs" / commit).is_file():
        commit = ref.read_text().strip()
    folder = repo / "snapshots" / commit
    return folder if commit and folder.is_dir() else None


def _cached_by_others(source: HubSource, finder: ModelFinder) -> Weights | None:
    """Find a model that another program cached without the repository's file list."""
    if not (folder := _snapshot(source)):
        return None
    files = (file for file in folder.rglob("*") if file.is_file())
    names = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    try:
        selection = selecting.select(source, finder, names, folder)
        listed = _select_from_cached_tree(source, finder)
        # Prefer the file list if there is one, since it shows up an incomplete download.
        if listed and listed.format == selection.format:
            selection = listed
        return selecting.checked(source, finder, folder, selection)
    except InvalidModel:
        return None


def _explain(source: HubSource, error: Exception) -> InvalidModel | DownloadFailed:
    repo = source.repo
    sign_in = "set HF_TOKEN or run `hf auth login`."
    if isinstance(error, errors.GatedRepoError):
        return InvalidModel(
            f"{repo} is gated.",
            f"Accept its terms at https://huggingface.co/{repo}, then {sign_in}",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InvalidModel(
            f"{repo} has no revision {source.revision!r}.", "Give a branch, a tag or a commit."
        )
    if http_status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InvalidModel(
            f"{repo} is not a local path, and the hub has no such repository or refused it.",
            f"Check the spelling. If it is private, {sign_in}",
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InvalidModel(f"{repo} is not in the cache.", "Unset HF_HUB_OFFLINE to fetch it.")
    return DownloadFailed(
        f"{repo} could not be downloaded: {quote(str(error) or type(error).__name__)}.",
        "Check the network, and retry.",
    )
