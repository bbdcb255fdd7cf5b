"""Finding the models that other programs have already put on this machine."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from infermux.core.errors import InvalidModel
from infermux.weights.formats.finder import ModelFinder, folder_listing, or_installed
from infermux.weights.formats.types import Listing
from infermux.weights.sources.source import HubSource, short_name

_LM_STUDIO_FOLDERS = ("~/.lmstudio/models", "~/.cache/lm-studio/models")


class LocalModel(NamedTuple):
    name: str
    source: str
    # Where it was found, for the user to read, such as "LM Studio".
    origin: str


def models_on_disk(folders: Iterable[Path]) -> Iterator[LocalModel]:
    """Find models in `folders`, the hub cache and LM Studio, whether or not an engine runs them."""
    for folder in folders:
        yield from _in_folder(folder.absolute(), "your folder")
    yield from _in_hub_cache()
    for name in _LM_STUDIO_FOLDERS:
        yield from _in_folder(Path(name).expanduser(), "LM Studio")


def _in_folder(top: Path, origin: str) -> Iterator[LocalModel]:
    formats = [each for each in or_installed(()) if not each.is_folder]
    for parent, children, _ in os.walk(top):
        children[:] = sorted(name for name in children if not name.startswith("."))
        listing = folder_listing(Path(parent))
        if _is_model_folder(listing):
            children.clear()
            yield LocalModel(short_name(Path(parent)), parent, origin)
        for name in sorted(name for each in formats for name in each.models_in(listing)):
            yield LocalModel(short_name(Path(name)), str(Path(parent, name)), origin)


def _is_model_folder(listing: Listing) -> bool:
    if listing.has("model_index.json"):
        return True
    graphs = (*listing.names, *listing.within("onnx"), *listing.within("openvino"))
    return listing.has("config.json") and any(
        name.endswith((".safetensors", ".xml", "model.onnx")) for name in graphs
    )


def _in_hub_cache() -> Iterator[LocalModel]:
    from infermux.weights.sources import hub

    for repo, folder in hub.cached_repos():
        found = list(_in_folder(folder, "the hub cache"))
        whole = None
        with contextlib.suppress(InvalidModel):
            whole = hub.cached_weights(HubSource(repo), ModelFinder())
            whole = whole or hub.cached_weights(HubSource(repo), ModelFinder(converts=True))
        for one in found:
            name = repo.partition("/")[2] if Path(one.source) == folder else one.name
            # A hub id outlives a snapshot's path, but is used only if it needs no more downloads.
            is_repo_model = whole and whole.path == Path(one.source)
            yield LocalModel(name, repo if is_repo_model else one.source, one.origin)
