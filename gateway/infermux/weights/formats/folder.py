"""Models that are a folder with a Transformers config.json."""

import re
from pathlib import Path
from typing import Literal

from infermux.core.engine import Weights
from infermux.core.request import Modality
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.side_files import (
    folder_sampling,
    folder_template,
    is_side_file,
    read_json,
)
from infermux.weights.formats.types import Listing, Metadata
from infermux.weights.sizes import config_cache, unpacked_cache

# By the word for its encoder in a model's files.
MODALITIES: dict[str, Modality] = {"vision": "image", "audio": "audio"}

_ENCODERS = re.compile(r"bert|mpnet|electra")

_POOLINGS: dict[Literal["mean", "cls", "last"], str] = {
    "cls": "cls_token",
    "last": "lasttoken",
    "mean": "mean_tokens",
}


class FolderFormat(WeightsFormat):
    is_folder = True

    def metadata(self, weights: Weights) -> Metadata:
        return _from_folder(weights.path)


def top_files(listing: Listing) -> list[str]:
    return sorted(name for name in listing.names if "/" not in name)


def side_files(listing: Listing) -> tuple[str, ...]:
    return tuple(filter(is_side_file, sorted(listing.names)))


def _from_folder(folder: Path) -> Metadata:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    kind, names = config.get("model_type", ""), " ".join(config.get("architectures") or ())
    operation = "generate"
    modalities = {name for tower, name in MODALITIES.items() if config.get(f"{tower}_config")}
    if kind == "whisper":
        operation, modalities = "transcribe", {"audio"}
    elif "ForSequenceClassification" in names:
        operation = "rerank"
    elif (folder / "modules.json").exists() or _ENCODERS.search(kind):
        operation = "embed"
    context = text.get("max_position_embeddings") or text.get("n_positions")
    if context and kind.endswith(("roberta", "mpnet")):
        context -= 2  # Their positions start after the padding token's.
    return Metadata(
        architecture=kind,
        operation=operation,
        modalities=frozenset({"text", *modalities}),
        pooling=_pooling(folder, kind),
        heads=text.get("num_attention_heads", 0),
        context=context or text.get("max_target_positions"),
        chat_template=folder_template(folder),
        sampling=folder_sampling(folder),
        vocabulary_size=text.get("vocab_size", 0),
        hidden_size=text.get("hidden_size", 0),
        layers=text.get("num_hidden_layers", 0),
        kv_unpacked=unpacked_cache(text),
        **config_cache(text),
    )


def _pooling(folder: Path, kind: str) -> Literal["mean", "cls", "last"]:
    given = read_json(folder / "1_Pooling/config.json")
    for name, key in _POOLINGS.items():
        if given.get(f"pooling_mode_{key}"):
            return name
    # An export seldom keeps that file.
    if not _ENCODERS.search(kind):
        return "last"
    return "cls" if re.search(r"\bbge\b", str(folder).lower()) else "mean"
