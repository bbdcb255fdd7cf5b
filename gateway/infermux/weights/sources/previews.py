"""Checking a GGUF on the hub before downloading it, with sparse files that hold only headers."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct

from infermux.core.errors import InvalidModel
from infermux.core.paths import cache_dir
from infermux.core.variant import Weights
from infermux.system.files import resize_sparsely
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.formats.gguf_files import asks_for_a_draft, not_a_model
from infermux.weights.formats.gguf_header import has_whole_header, read_header
from infermux.weights.formats.names import shard_names
from infermux.weights.formats.types import Selection
from infermux.weights.sources import blobs, selecting
from infermux.weights.sources.retries import http_status
from infermux.weights.sources.source import HubSource

# How much of a file to fetch, in turn, until its header is complete. The largest vocabulary in use
# takes 15 MB.
_HEADER_FETCH_BYTES = [2**power for power in range(18, 29, 2)]


class Preview(Struct, frozen=True):
    """What a download would fetch."""

    # The size of each large file, by name.
    files: dict[str, int]
    # Set for a GGUF. The files hold only headers, and exist only while the callback runs.
    weights: Weights | None = None


def select_by_headers(
    source: HubSource,
    finder: ModelFinder,
    sizes: Mapping[str, int],
    blob_paths: Mapping[str, Path],
    check_preview: Callable[[Preview], object] | None,
    check_side_files: Callable[[Path], object] | None = None,
) -> Selection:
    """Select the files to download, and pass a preview of them to `check_preview`. Blocks.

    Before that, `check_side_files` gets a folder with the small files of a model in safetensors.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = _SparseCopy(source, sizes, Path(folder))
        try:
            selection, weights = copy.select(finder)
            if check_side_files and selection.format == "safetensors":
                for name in selection.side_files:
                    copy.fetch_whole(name)
                check_side_files(copy.folder / selecting.folder_of(source, selection))
            if check_preview:
                files = {name: sizes.get(name, 0) for name in selection.large_files}
                check_preview(Preview(files, weights))
        except InvalidModel as error:
            # Engines, third-party ones too, must get real paths and may quote them. The user knows
            # these files by their repository.
            error.cause = error.cause.replace(folder, source.repo)
            error.remedy = error.remedy.replace(folder, source.repo)
            raise error.fresh() from None
        for name in set(selection.large_files).intersection(copy.fetched_bytes, blob_paths):
            blobs.seed_download(blob_paths[name], copy.folder / name, copy.fetched_bytes[name])
    return selection


def without_rejects(source: HubSource, sizes: Mapping[str, int]) -> dict[str, int]:
    """Drop the GGUFs whose headers showed, in an earlier preview, that they are not models."""
    linked = shard_names(source.path or "")
    return {
        name: size
        for name, size in sizes.items()
        if name in linked
        or not (name.lower().endswith(".gguf") and _rejection_marker(source, name, size).exists())
    }


def _rejection_marker(source: HubSource, name: str, size: int) -> Path:
    digest = hashlib.sha256(repr((source.repo, name, size)).encode()).hexdigest()[:32]
    return cache_dir("not-models", "v1", digest)


class _SparseCopy:
    """A repository's files in `folder`, each at its full size but holding only its header."""

    def __init__(self, source: HubSource, sizes: Mapping[str, int], folder: Path) -> None:
        self._source, self._sizes, self.folder = source, sizes, folder
        # How many bytes at the start of each file are real.
        self.fetched_bytes: dict[str, int] = {}

    def select(self, finder: ModelFinder) -> tuple[Selection, Weights | None]:
        """Select the model's files. For a GGUF, also check the headers and return the weights."""
        source, sizes = self._source, self._sizes
        while True:
            selection = selecting.select(source, finder, without_rejects(source, sizes))
            if selection.format != "gguf":
                return selection, None
            first = selection.weights[0]
            # A file that the user named is never replaced by another.
            is_named = source.path in selection.weights or asks_for_a_draft(source.tag)
            try:
                if is_named or not not_a_model(read_header(self._fetch_header(first))):
                    for name in selection.large_files:
                        self._fetch_header(name)
                    return selection, finder.checked(self.folder, selection, immutable=True)
            except Exception as error:
                # The hub may refuse range requests for a file that is too large for plain HTTP.
                huge = any(
                    sizes.get(name, 0) >= blobs.MAX_HTTP_BYTES for name in selection.large_files
                )
                if huge and http_status(error) in (400, 403, 413, 416):
                    return selection, None
                raise
            marker = _rejection_marker(source, first, sizes[first])
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def fetch_whole(self, name: str) -> None:
        url, target = self._prepare(name)
        blobs.fetch_prefix(url, target, self._sizes[name], up_to=self._sizes[name])

    def _prepare(self, name: str) -> tuple[str, Path]:
        """Create a file's copy, if there is none. Return its URL and its path."""
        from huggingface_hub import hf_hub_url

        source, target = self._source, self.folder / name
        if name not in self._sizes or not target.resolve().is_relative_to(self.folder.resolve()):
            raise InvalidModel(f"{source.repo} has no {name}.", "Choose another quantisation.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
        return hf_hub_url(source.repo, name, revision=source.revision), target

    def _fetch_header(self, name: str) -> Path:
        url, target = self._prepare(name)
        if name not in self.fetched_bytes:
            size = self._sizes[name]
            for up_to in _HEADER_FETCH_BYTES:
                blobs.fetch_prefix(url, target, size, up_to=up_to)
                if has_whole_header(target):
                    break
            self.fetched_bytes[name] = min(target.stat().st_size, size)
            resize_sparsely(target, size)
        return target
