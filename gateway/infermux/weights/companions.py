"""Applying a variant's `projector` and `sha256` settings to its weights. These block."""

import functools
from pathlib import Path

from msgspec import structs

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.system.files import edition_of
from infermux.weights.formats.gguf import projects_into
from infermux.weights.sources.blobs import sha256_of


def with_projector(weights: Weights, named: Path) -> Weights:
    if weights.format != "gguf" or not named.is_file() or not projects_into(named, weights.path):
        raise InvalidModel(
            f"{named} is not a GGUF projector for this model.", "Correct `projector`."
        )
    return structs.replace(weights, projector=named)


def check_sha256(weights: Weights, expected: str) -> None:
    file = max(weights.files, key=lambda path: path.stat().st_size)
    if (found := _cached_sha256(file, edition_of(file))) != expected.lower():
        raise InvalidModel(
            f"{file} has the SHA-256 {found}, not the config's.",
            "Fetch it again or, if you trust it, correct `sha256`.",
        )


@functools.lru_cache(maxsize=256)
def _cached_sha256(file: Path, edition: object) -> str:
    return sha256_of(file)
