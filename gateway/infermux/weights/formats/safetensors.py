"""Safetensors, as Transformers saves them."""

import re

from infermux.weights.formats.folder import FolderFormat, side_files, top_files
from infermux.weights.formats.names import shard_names
from infermux.weights.formats.types import Listing, Selection


class Safetensors(FolderFormat):
    name = "safetensors"
    suffix = ".safetensors"
    title = "safetensors"
    rank = 30

    def recognizes(self, start: bytes) -> bool:
        return start[8:9] == b"{"

    def select(self, listing: Listing) -> Selection | None:
        top = top_files(listing)
        # Some repositories hold the same weights twice, as consolidated.safetensors too.
        shards = [name for name in top if re.fullmatch(r"model([-.].+)?\.safetensors", name)]
        if "config.json" not in top or not shards:
            return None
        # A model's own code is run only where the config trusts it.
        side = (*side_files(listing), *(name for name in top if name.endswith(".py")))
        return Selection(self.name, tuple(sorted({*shards, *shard_names(shards[0])})), side)
