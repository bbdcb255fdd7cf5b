"""Models that are a folder with a Transformers config.json."""

import re
from pathlib import Path
from typing import Literal

from infermux.core.request import Modality
from infermux.core.variant import Weights
from infermux.weights.formats import embedding
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.side_files import (
    folder_sampling,
    folder_template,
    is_side_file,
    read_json,
)
from infermux.weights.formats.types import Listing, Metadata
from infermux.weights.sizes import config_cache, unpacked_cache

# Each modality, by the word that a model's files use for its encoder.
MODALITIES: dict[str, Modality] = {"vision": "image", "audio": "audio"}

# The later GTE models are of the type "new".
_ENCODER_MODEL_TYPES = re.compile(r"bert|mpnet|electra|^new$")

_POOLINGS: dict[str, Literal["mean", "cls", "last"]] = {
    "cls": "cls",
    "lasttoken": "last",
    "mean": "mean",
}
# The architectures whose graphs weights/convert/ir builds.
_PLAIN_ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "whisper")


class FolderFormat(WeightsFormat):
    is_folder = True

    def metadata(self, weights: Weights) -> Metadata:
        return _folder_metadata(weights.path)


def top_files(listing: Listing) -> list[str]:
    return sorted(name for name in listing.names if "/" not in name)


def side_files(listing: Listing) -> tuple[str, ...]:
    return tuple(filter(is_side_file, sorted(listing.names)))


def operation_in(folder: Path) -> str:
    config = read_json(folder / "config.json")
    if (kind := str(config.get("model_type"))) == "whisper":
        return "transcribe"
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "rerank"
    is_embedder = (folder / "modules.json").exists() or _ENCODER_MODEL_TYPES.search(kind)
    return "embed" if is_embedder else "generate"


def has_plain_layers(folder: Path) -> bool:
    """Whether this is a BERT-like or Whisper model that a converter can build without torch."""
    config = read_json(folder / "config.json")
    return (
        config.get("model_type") in _PLAIN_ARCHITECTURES
        and config.get("hidden_act", config.get("activation_function", "gelu")) == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not any(map(config.get, ("auto_map", "quantization_config", "scale_embedding")))
        and (folder / "tokenizer.json").is_file()
    )


def allows_full_precision(listing: Listing) -> bool:
    """Whether the source's tag, if any, allows the unquantised (F32) export."""
    return (listing.tag or "F32").upper() == "F32"


def needs_shipped_graph(listing: Listing) -> bool:
    """Whether to use the ONNX or OpenVINO export that comes with an embedder or a reranker.

    Before config.json is downloaded, this is true only for a model without safetensors.
    """
    if not (listing.has("config.json") and listing.has("tokenizer.json")):
        return False
    lacks_safetensors = not any(name.endswith(".safetensors") for name in top_files(listing))
    if not (folder := listing.folder) or not (folder / "config.json").is_file():
        return lacks_safetensors
    wanted = lacks_safetensors or (listing.converts and not has_plain_layers(folder))
    return wanted and operation_in(folder) in ("embed", "rerank")


def _folder_metadata(folder: Path) -> Metadata:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    kind, operation = config.get("model_type", ""), operation_in(folder)
    modalities = {name for tower, name in MODALITIES.items() if config.get(f"{tower}_config")}
    if operation == "transcribe":
        modalities = {"audio"}
    context = text.get("max_position_embeddings") or text.get("n_positions")
    if context and kind.endswith(("roberta", "mpnet", "camembert")):
        context -= 2  # These models number positions from after the padding token's index.
    positions = context
    if operation in ("embed", "rerank") and (trained := embedding.trained_length(folder)):
        # Nomic's models take more tokens than their `n_positions`.
        positions = positions if "max_position_embeddings" in text else max(positions or 0, trained)
        context = min(trained, positions or trained)
    return Metadata(
        architecture=kind,
        operation=operation,
        modalities=frozenset({"text", *modalities}),
        pooling=pooling_in(folder),
        prompts=embedding.prompts(folder),
        positions=positions,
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


def pooling_in(folder: Path) -> Literal["mean", "cls", "last"]:
    for name in filter(_POOLINGS.__contains__, embedding.poolings(folder)):
        return _POOLINGS[name]
    # An export seldom keeps the pooling config, so guess from the model's type and name.
    if not _ENCODER_MODEL_TYPES.search(str(read_json(folder / "config.json").get("model_type"))):
        return "last"
    return "cls" if re.search(r"\bbge\b", str(folder).lower()) else "mean"
