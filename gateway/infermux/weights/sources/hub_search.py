"""Searching the hub for models, with the size of each of their quantizations. This blocks."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec import Struct

from infermux.core.errors import InvalidModel
from infermux.weights.convert.gguf_conversion import BITS_PER_WEIGHT
from infermux.weights.formats import gguf_files
from infermux.weights.formats.gguf import Gguf
from infermux.weights.formats.types import Listing
from infermux.weights.sources import hub
from infermux.weights.sources.retries import retry_if_rate_limited
from infermux.weights.sources.source import HubSource

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

# What a model does, by the hub's name for its task.
_USES = {
    **dict.fromkeys(("text-generation", "image-text-to-text", "any-to-any"), "chat"),
    **dict.fromkeys(("feature-extraction", "sentence-similarity"), "embed"),
    "text-ranking": "rerank",
    "automatic-speech-recognition": "transcribe",
}
# Safetensors with one of these tags are packed for another program, and cannot be converted.
_PACKED_TAGS = {"mlx", "awq", "gptq", "exl2", "exl3", "bitsandbytes", "compressed-tensors", "peft"}
_CONVERTED_TAGS = ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
# Many results are of kinds that are left out, so more are asked for than will be shown.
_RESULTS_PER_ROW = 5


class HubModel(Struct, frozen=True):
    repo: str
    use: str
    downloads: int
    is_gated: bool
    # The bytes of the weights that each tag loads. A model that needs no tag has the key "".
    sizes: dict[str, int]
    # The bytes of safetensors that any tag is converted from, or 0 for a GGUF.
    unconverted_bytes: int = 0


def search(words: str, limit: int) -> list[HubModel]:
    """List the most downloaded models that match, and that infermux can read or convert."""
    from huggingface_hub import HfApi

    def ask() -> list["ModelInfo"]:
        found = HfApi().list_models(
            search=words,
            sort="downloads",
            limit=limit * _RESULTS_PER_ROW,
            expand=["downloads", "gated", "pipeline_tag", "safetensors", "tags"],
        )
        return list(found)

    with hub.explained_errors(None):
        listed = itertools.islice(filter(_is_readable, retry_if_rate_limited(ask)), limit)
        with ThreadPoolExecutor(4) as pool:
            return [model for model in pool.map(_describe, listed) if model.sizes]


def _is_readable(info: "ModelInfo") -> bool:
    tags = set(info.tags or ())
    if "gguf" in tags:
        return info.pipeline_tag in (None, *_USES)
    if info.pipeline_tag == "automatic-speech-recognition" and "whisper" not in tags:
        return False
    return bool(info.safetensors) and info.pipeline_tag in _USES and not tags & _PACKED_TAGS


def _describe(info: "ModelInfo") -> HubModel:
    use = _USES.get(info.pipeline_tag or "", "chat")
    facts = info.id, use, info.downloads or 0, bool(info.gated)
    if "gguf" in (info.tags or ()):
        return HubModel(*facts, _gguf_sizes(info.id))
    assert info.safetensors
    count, by_type = info.safetensors.total, info.safetensors.parameters
    stored = sum(number * (4 if kind == "F32" else 2) for kind, number in by_type.items())
    if use != "chat":
        return HubModel(*facts, {"": count * 4}, stored)
    sizes = {tag: int(count * BITS_PER_WEIGHT[tag] / 8) for tag in _CONVERTED_TAGS}
    return HubModel(*facts, sizes, stored)


def _gguf_sizes(repo: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    # A private or a deleted repository can still be in the search's index.
    with contextlib.suppress(InvalidModel), hub.explained_errors(source := HubSource(repo)):
        files = {file.path: file.size for file in hub.list_files(source)}
        models, listing = (
            gguf_files.models_among(files, files),
            Listing([*files], repo, sizes=files),
        )
        for tag in filter(None, map(gguf_files.quant_of, models)):
            chosen = Gguf().files_of(gguf_files.pick_quant(models, tag, repo), listing)
            sizes[tag.upper()] = sum(files.get(name, 0) for name in chosen.large_files)
    return sizes
