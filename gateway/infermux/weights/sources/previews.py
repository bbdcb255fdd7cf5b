"""A hub's GGUF as sparse files with only their headers, which is enough to judge it by."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.core.paths import cache_dir
from infermux.system.files import resize_sparsely
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.formats.gguf_files import asks_for_a_draft, not_a_model
from infermux.weights.formats.gguf_header import has_whole_header, read_header
from infermux.weights.formats.names import shard_names
from infermux.weights.formats.types import Selection
from infermux.weights.sources import blobs, selecting
from infermux.weights.sources.patience import status_of
from infermux.weights.sources.source import HubSource

# The largest vocabulary in use takes 15 MB.
_STEPS = [2**power for power in range(18, 29, 2)]


class Preview(Struct, frozen=True):
    """What a download would fetch."""

    # The sizes of its large files, by name.
    files: dict[str, int]
    # For a GGUF. Its files are there only during the call that is given them.
    weights: Weights | None = None


def without_rejects(source: HubSource, sizes: Mapping[str, int]) -> dict[str, int]:
    """Less the files that are named like models, and whose headers showed that they are not."""
    linked = shard_names(source.path or "")
    return {
        name: size
        for name, size in sizes.items()
        if name in linked
        or not (name.lower().endswith(".gguf") and _mark(source, name, size).exists())
    }


def _mark(source: HubSource, name: str, size: int) -> Path:
    digest = hashlib.sha256(repr((source.repo, name, size)).encode()).hexdigest()[:32]
    return cache_dir("not-models", "v1", digest)


class Headers:
    """Stand-ins, in `folder`, for a repository's files. Its methods block."""

    def __init__(self, source: HubSource, sizes: Mapping[str, int], folder: Path) -> None:
        self._source, self._sizes, self.folder = source, sizes, folder
        # How many of each one's first bytes are real.
        self.fetched: dict[str, int] = {}

    def choose(self, finder: ModelFinder) -> tuple[Selection, Weights | None]:
        """Choose among the files, and for a GGUF check its headers."""
        source, sizes = self._source, self._sizes
        while True:
            selection = selecting.select(source, finder, without_rejects(source, sizes))
            if selection.format != "gguf":
                return selection, None
            first = selection.weights[0]
            # No other file may take the place of one that was asked for.
            is_named = source.path in selection.weights or asks_for_a_draft(source.tag)
            try:
                if is_named or not not_a_model(read_header(self._fetch(first))):
                    for name in selection.large_files:
                        self._fetch(name)
                    return selection, finder.checked(self.folder, selection, immutable=True)
            except Exception as error:
                # The hub may serve no part of a file that is only for its own protocol.
                huge = any(sizes.get(name, 0) >= blobs.LARGEST for name in selection.large_files)
                if huge and status_of(error) in (400, 403, 413, 416):
                    return selection, None
                raise
            (mark := _mark(source, first, sizes[first])).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_url

        source, target = self._source, self.folder / name
        if name not in self._sizes or not target.resolve().is_relative_to(self.folder.resolve()):
            raise InvalidModel(f"{source.repo} has no {name}.", "Choose another quantisation.")
        if name not in self.fetched:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
            url, size = hf_hub_url(source.repo, name, revision=source.revision), self._sizes[name]
            for enough in _STEPS:
                blobs.fetch_start(url, target, size, up_to=enough)
                if has_whole_header(target):
                    break
            self.fetched[name] = min(target.stat().st_size, size)
            resize_sparsely(target, size)
        return target
