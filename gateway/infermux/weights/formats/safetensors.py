"""Safetensors, as Transformers saves them."""

import re
from pathlib import PurePath
from types import MappingProxyType

from infermux.core.errors import InvalidModel
from infermux.weights.formats.folder import FolderFormat, side_files, top_files
from infermux.weights.formats.names import files_ending, shard_names
from infermux.weights.formats.side_files import read_json
from infermux.weights.formats.types import Listing, Selection

_INDEX = "model.safetensors.index.json"
_OTHER_PRECISION = re.compile(r"model\.(fp32|fp16|bf16)[-.]")


class Safetensors(FolderFormat):
    name = "safetensors"
    suffix = ".safetensors"
    title = "safetensors"
    rank = 30
    lookalikes = MappingProxyType(
        {"pytorch_model.bin": "is a pickle, which can run code when it is read, so it is not used."}
    )

    def recognizes(self, start: bytes) -> bool:
        return start[8:9] == b"{"

    def select(self, listing: Listing) -> Selection | None:
        top = top_files(listing)
        if "config.json" not in top or not (
            shards := _shards_in_index(listing) or _shards_by_name(top)
        ):
            return None
        # The model's Python files are fetched too, but run only if the config trusts them.
        side = (*side_files(listing), *(name for name in top if name.endswith(".py")))
        return Selection(self.name, tuple(sorted(shards)), side)


def _shards_in_index(listing: Listing) -> set[str]:
    """Return the files that the index names, if the index is on disk and is not stale."""
    if not listing.folder or _INDEX not in listing.names:
        return set()
    weight_map = read_json(listing.folder / _INDEX).get("weight_map")
    named = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if any(PurePath(name).anchor or ".." in PurePath(name).parts for name in named):
        cause = f"The index of {listing.where} names a file outside the model's folder."
        raise InvalidModel(cause, "Fetch the model again.")
    # A derived model often still has its base model's index, which names other files.
    is_current = any(name in listing.names or (listing.folder / name).exists() for name in named)
    return named if is_current else set()


def _shards_by_name(top: list[str]) -> set[str]:
    # Some repositories hold the same weights twice, as consolidated.safetensors too.
    if shards := [name for name in top if re.fullmatch(r"model([-.].+)?\.safetensors", name)]:
        shards = [name for name in shards if not _OTHER_PRECISION.match(name)] or shards
        return {*shards, *shard_names(shards[0])}
    return set(files_ending(top, ".safetensors")) if _INDEX in top else set()
