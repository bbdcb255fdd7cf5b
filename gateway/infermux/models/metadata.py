"""What a model's files say about it, in one shape for every format."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.core.request import Sampling
from infermux.models.formats import read_json
from infermux.models.gguf_header import GgufHeader, read_header
from infermux.models.kv_cache import config_cache, gguf_cache

# generation_config.json's name for each recommended setting, and GGUF's.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class Metadata(Struct, frozen=True, kw_only=True):
    architecture: str
    context: int | None
    chat_template: str | None
    # The sampling that the model's makers recommend.
    sampling: Sampling
    vocabulary_size: int
    hidden_size: int
    layers: int
    # The numbers that the KV cache keeps for a token, in layers that see the whole context and in
    # those that see only the last `window` tokens.
    kv_full: int
    kv_sliding: int
    window: int


def read_metadata(weights: Weights) -> Metadata:
    """Blocks for up to a second on a large vocabulary."""
    try:
        if weights.format == "gguf":
            return msgspec.convert(_from_gguf(read_header(weights.path)), Metadata)
        return msgspec.convert(_from_folder(weights.path), Metadata)
    except (
        msgspec.ValidationError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise InvalidModel(
            f"{weights.path} has damaged metadata ({error}).", "Fetch the model again."
        ) from None


def _from_gguf(header: GgufHeader) -> dict[str, Any]:
    return {
        "architecture": header.architecture,
        "context": header.get("{arch}.context_length") or None,
        "chat_template": header.get("tokenizer.chat_template"),
        "sampling": _sampling({name: header.get(key) for name, key in SAMPLING_KEYS.items()}),
        "vocabulary_size": next((t.shape[-1] for t in header.tensors if "token_embd" in t.name), 0),
        "hidden_size": header.get("{arch}.embedding_length", 0),
        "layers": header.get("{arch}.block_count", 0),
        **gguf_cache(header),
    }


def _from_folder(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    return {
        "architecture": config.get("model_type", ""),
        "context": text.get("max_position_embeddings") or text.get("n_positions"),
        "chat_template": folder_template(folder),
        "sampling": folder_sampling(folder),
        "vocabulary_size": text.get("vocab_size", 0),
        "hidden_size": text.get("hidden_size", 0),
        "layers": text.get("num_hidden_layers", 0),
        **config_cache(text),
    }


def folder_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig", errors="replace")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = {item["name"]: item["template"] for item in template}.get("default")
        if template:
            return str(template)
    return None


def folder_sampling(folder: Path) -> dict[str, Any]:
    return _sampling(read_json(folder / "generation_config.json"))


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    """The recommendations that are in range. A bad one should not keep a model from loading."""
    usable = {}
    for name in SAMPLING_KEYS:
        if given.get(name) is not None:
            with contextlib.suppress(msgspec.ValidationError):
                msgspec.convert({name: given[name]}, Sampling)
                usable[name] = given[name]
    return usable
