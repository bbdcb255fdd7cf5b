"""Fetching from the Hugging Face hub, into its standard cache."""

import functools
import glob
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx2

from infermux.core.engine import Weights
from infermux.core.errors import DownloadFailed, InfermuxError, InvalidModel, quote
from infermux.system.files import replace
from infermux.weights.disk import disk_errors, require_space
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.formats.types import Selection
from infermux.weights.sources import blobs, previews, selecting
from infermux.weights.sources.fetched import note_fetched
from infermux.weights.sources.patience import patiently, status_of
from infermux.weights.sources.progress import Tracker
from infermux.weights.sources.proxies import UnusableProxy, proxied_client
from infermux.weights.sources.source import HubSource

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils._http import hf_request_event_hook

# The hub's own client, but for how it reads proxy settings. The hook enforces HF_HUB_OFFLINE.
hub.set_client_factory(
    lambda: proxied_client(httpx2, event_hooks={"request": [hf_request_event_hook]}, timeout=None)
)

# Sees the small files of a safetensors model before the large ones are fetched, and may refuse.
Vet = Callable[[Path], object]
# Sees what would be fetched before any of it is, and may refuse.
Judge = Callable[[previews.Preview], object]
# How the hub client's bar for bytes on disk is named.
_ON_DISK = "Reconstruct"


def cached_weights(source: HubSource, finder: ModelFinder) -> Weights | None:
    """The model, if the cache has all of it. Uses no network."""
    selection, folder = _listed(source, finder), _snapshot(source)
    names = selection.large_files + selection.side_files if selection else ()
    if selection and folder and all((folder / name).is_file() for name in names):
        return selecting.checked(source, finder, folder, selection)
    return None


def _listed(source: HubSource, finder: ModelFinder) -> Selection | None:
    """The model's files, if the cache has the repository's file list."""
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
    """With the config and the index of a model that is a folder, once those have been fetched."""
    found = selecting.select(source, finder, sizes)
    if _has_config(source, found):
        return selecting.select(source, finder, sizes, _snapshot(source))
    return found


def _has_config(source: HubSource, selection: Selection) -> bool:
    return f"{selecting.folder_of(source, selection)}config.json" in selection.side_files


def download(
    source: HubSource, finder: ModelFinder, vet: Vet, progress: Tracker, judge: Judge | None = None
) -> Weights:
    """Fetch the files that the model needs, and no others."""
    try:
        with disk_errors(Path(constants.HF_HUB_CACHE)):
            return _download(source, finder, vet, progress, judge)
    except UnusableProxy:
        if found := _cached_by_others(source, finder):
            return found
        raise
    except InfermuxError:
        raise
    except Exception as error:
        # The hub client's network errors share no base class.
        if found := _cached_by_others(source, finder):
            return found
        raise _explain(source, error) from error


def _previewed(
    source: HubSource,
    finder: ModelFinder,
    sizes: dict[str, int],
    blob_of: dict[str, Path],
    judge: Judge | None,
) -> Selection:
    with tempfile.TemporaryDirectory() as folder:
        headers = previews.Headers(source, sizes, Path(folder))
        try:
            selection, weights = headers.choose(finder)
            if judge:
                files = {name: sizes.get(name, 0) for name in selection.large_files}
                judge(previews.Preview(files, weights))
        except InvalidModel as error:
            if folder not in str(error):
                raise
            # The message is about the repository's files, and not their stand-ins.
            parts = (part.replace(folder, source.repo) for part in (error.cause, error.remedy))
            raise type(error)(*parts) from None
        for name in set(selection.large_files).intersection(headers.fetched, blob_of):
            blobs.begin_with(blob_of[name], headers.folder / name, headers.fetched[name])
    return selection


def _download(
    source: HubSource, finder: ModelFinder, vet: Vet, progress: Tracker, judge: Judge | None
) -> Weights:
    listing = functools.partial(hub.HfApi().list_repo_tree, revision=source.revision)
    tree = patiently(lambda: list(listing(source.repo, recursive=True)))
    files = {file.path: file for file in tree if isinstance(file, hub.RepoFile)}
    sizes = {name: file.size for name, file in files.items()}
    blob_of = {
        name: _repo_folder(source) / "blobs" / lfs.sha256
        for name, file in files.items()
        if (lfs := file.lfs) and blobs.is_digest(lfs.sha256) and lfs.size < blobs.LARGEST
    }
    selection = _previewed(source, finder, sizes, blob_of, judge)

    def fetch(names: Sequence[str], *, quietly: bool) -> Path:
        progress.check()
        have = _snapshot(source)
        missing = [name for name in names if not (have and (have / name).is_file())]
        large = {name: blob_of[name] for name in missing if name in blob_of}
        new = [name for name in missing if not (name in large and large[name].exists())]
        progress.total = sum(sizes.get(name, 0) for name in missing)
        progress.done = sum(map(blobs.fetched_bytes, large.values()))
        require_space(Path(constants.HF_HUB_CACHE), progress.total - progress.done)
        if large:
            counts = {"initial": progress.done, "total": progress.total, "unit_scale": True}
            bar = _progress_bar(source.repo, progress, shown=not quietly)
            with bar(desc=_ON_DISK, unit="B", **counts) as shown:
                for name, blob in large.items():
                    url = hub.hf_hub_url(source.repo, name, revision=source.revision)
                    blobs.fetch_blob(url, blob, sizes[name], shown.update)
        links = are_symlinks_supported(_repo_folder(source))
        snapshot = functools.partial(
            hub.snapshot_download,
            source.repo,
            revision=source.revision,
            allow_patterns=[glob.escape(name) for name in names],
            # With no links, one thread may move away a blob that an identical file's is to copy.
            max_workers=8 if links else 1,
            tqdm_class=_progress_bar(
                source.repo, progress, shown=bool(missing) and not (quietly or large)
            ),
        )
        if large and not links:
            _move_in(large, Path(str(patiently(functools.partial(snapshot, allow_patterns=[])))))
        folder = patiently(snapshot)
        for name in set(missing) - set(large):
            listed = files[name].lfs if name in files else None
            if listed and blobs.sha256_of(Path(str(folder), name)) != listed.sha256:
                drop_damaged(source)
                Path(str(folder), name).unlink(missing_ok=True)
                raise DownloadFailed(f"{name} arrived damaged: its checksum is wrong.", "Retry.")
        weights = set(selection.large_files)
        note_fetched(source.repo, (Path(str(folder), name) for name in new if name in weights))
        return Path(str(folder))

    if selection.side_files:
        folder = fetch(selection.side_files, quietly=True)
        if _has_config(source, selection):
            first, selection = selection, _select(source, finder, sizes)
            if rest := sorted(set(selection.side_files) - set(first.side_files)):
                fetch(rest, quietly=True)
        if selection.format == "safetensors":
            vet(folder / selecting.folder_of(source, selection))
    return selecting.checked(source, finder, fetch(selection.large_files, quietly=False), selection)


def _move_in(found: dict[str, Path], snapshot: Path) -> None:
    """With no links, the hub client would keep each blob and a copy of it."""
    for name, blob in found.items():
        if (target := snapshot / name).resolve().is_relative_to(
            snapshot.resolve()
        ) and blob.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            replace(blob, target)


def _progress_bar(label: str, progress: Tracker, *, shown: bool) -> type:
    """One bar, of bytes on disk, where the hub client would draw three."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # Each such class would start a thread that never ends.
        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            self._counts = on_disk = str(options.get("desc")).startswith(_ON_DISK)
            hidden = not (shown and on_disk) or constants.HF_HUB_DISABLE_PROGRESS_BARS
            pace = 0.1 if os.isatty(2) else 5
            options |= {"desc": f"Downloading {label}", "bar_format": None, "mininterval": pace}
            options["disable"] = bool(hidden)
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> bool | None:
            progress.done += int(n or 0) * self._counts
            progress.check()
            return super().update(n)

        def set_description(self, *_: object, **__: object) -> None:
            # The hub client renames the bar when it is done, and never closes it.
            self.close()

        def set_postfix_str(self, *_: object, **__: object) -> None:
            pass

    return Bar


def cached_repos() -> list[tuple[str, Path]]:
    """Each repository in the cache that has its main branch, with its folder."""
    names = (
        folder.name.split("--", 2) for folder in Path(constants.HF_HUB_CACHE).glob("models--*--*")
    )
    repos = sorted(f"{org}/{name}" for _, org, name in names)
    return [(repo, folder) for repo in repos if (folder := _snapshot(HubSource(repo)))]


def drop_damaged(source: HubSource) -> list[str]:
    """Check the cached files that are named for their checksums, and remove any that fail."""
    folder, damaged = _snapshot(source), []
    for file in folder.rglob("*") if folder else ():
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
    """A model that another program cached without the repository's file list."""
    if not (folder := _snapshot(source)):
        return None
    files = (file for file in folder.rglob("*") if file.is_file())
    names = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    try:
        selection = selecting.select(source, finder, names, folder)
        listed = _listed(source, finder)
        # With a file list, weights that are missing show a download that was cut short.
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
    if status_of(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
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
