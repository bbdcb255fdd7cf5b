"""What a model's files say about it, in one shape for every format."""

import contextlib
import re
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.core.operations import Operation
from infermux.core.request import Modality, Sampling
from infermux.models.formats import read_json
from infermux.models.gguf_header import read_header
from infermux.models.kv_cache import config_cache, gguf_cache
from infermux.models.litertlm import read_bundle
from infermux.models.on_device import side_folder
from infermux.models.pte import read_program

# generation_config.json's name for each recommended setting, and GGUF's.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


_SENSES = {"vision": "image", "audio": "audio"}
_ENCODERS = re.compile(r"bert|mpnet|electra")
_RANK_POOLING = 4
# A compiled graph doesn't give its dimensions.
_COMPILED: dict[str, Any] = {"operation": "generate", "pooling": "last"} | dict.fromkeys(
    ("vocabulary_size", "hidden_size", "layers", "heads", "kv_full", "kv_sliding", "window"), 0
)


class Metadata(Struct, frozen=True, kw_only=True):
    architecture: str
    # What the weights are for, and what they take. An engine may manage less.
    operation: Operation
    modalities: frozenset[Modality]
    # How an embedding model makes one vector from its tokens'.
    pooling: Literal["mean", "cls", "last"]
    context: int | None
    chat_template: str | None
    # The sampling that the model's makers recommend.
    sampling: Sampling
    vocabulary_size: int
    hidden_size: int
    layers: int
    heads: int
    # The numbers that the KV cache keeps for a token, in layers that see the whole context and in
    # those that see only the last `window` tokens.
    kv_full: int
    kv_sliding: int
    window: int


def read_metadata(weights: Weights) -> Metadata:
    """Blocks for up to a second on a large vocabulary."""
    readers = {"gguf": _from_gguf, "litertlm": _from_bundle, "pte": _from_program}
    try:
        if weights.format in readers:
            return msgspec.convert(readers[weights.format](weights), Metadata)
        return msgspec.convert(_from_folder(weights.path), Metadata)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
    ) as error:
        raise InvalidModel(
            f"{weights.path} has damaged metadata ({error}).", "Fetch the model again."
        ) from None


def _from_gguf(weights: Weights) -> dict[str, Any]:
    header = read_header(weights.path)
    projector = read_header(weights.projector).fields if weights.projector else {}
    pooling = header.get("{arch}.pooling_type")
    operation = "generate"
    if pooling == _RANK_POOLING or any(t.name.startswith("cls.") for t in header.tensors):
        operation = "rerank"
    elif pooling or header.get("{arch}.attention.causal") is False:
        operation = "embed"
    heads = header.get("{arch}.attention.head_count", 0)
    return {
        "operation": operation,
        "modalities": {"text"}
        | {name for sense, name in _SENSES.items() if projector.get(f"clip.has_{sense}_encoder")},
        "pooling": {2: "cls", 3: "last"}.get(pooling, "mean"),
        "heads": max(heads) if isinstance(heads, list) else heads,
        "architecture": header.architecture,
        "context": header.get("{arch}.context_length") or None,
        "chat_template": header.get("tokenizer.chat_template"),
        "sampling": _sampling({name: header.get(key) for name, key in SAMPLING_KEYS.items()}),
        "vocabulary_size": next((t.shape[-1] for t in header.tensors if "token_embd" in t.name), 0),
        "hidden_size": header.get("{arch}.embedding_length", 0),
        "layers": header.get("{arch}.block_count", 0),
        **gguf_cache(header),
    }


def _from_bundle(weights: Weights) -> dict[str, Any]:
    bundle = read_bundle(weights.path)
    return _COMPILED | {
        "architecture": bundle.architecture,
        "modalities": bundle.modalities,
        # The header has only a default. The limit is in the graph, which the engine asks about.
        "context": None,
        "chat_template": bundle.chat_template,
        "sampling": _sampling(bundle.sampling),
    }


def _from_program(weights: Weights) -> dict[str, Any]:
    """The config.json beside a .pte describes its source, with a longer window and more senses."""
    program, folder = read_program(weights.path), side_folder(weights)
    template = folder_template(folder)
    for vocabulary in () if template else sorted(folder.glob("*.gguf")):
        with contextlib.suppress(InvalidModel):
            template = template or read_header(vocabulary).get("tokenizer.chat_template")
    return _COMPILED | {
        "architecture": read_json(folder / "config.json").get("model_type", ""),
        "modalities": {"text"},
        "context": program.context,
        "chat_template": template,
        "sampling": folder_sampling(folder),
        "vocabulary_size": program.constant("get_vocab_size") or 0,
        "layers": program.constant("get_n_layers") or 0,
    }


def _from_folder(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    kind, names = config.get("model_type", ""), " ".join(config.get("architectures") or ())
    operation = "generate"
    senses = {name for sense, name in _SENSES.items() if config.get(f"{sense}_config")}
    if kind == "whisper":
        operation, senses = "transcribe", {"audio"}
    elif "ForSequenceClassification" in names:
        operation = "rerank"
    elif (folder / "modules.json").exists() or _ENCODERS.search(kind):
        operation = "embed"
    context = text.get("max_position_embeddings") or text.get("n_positions")
    if context and kind.endswith(("roberta", "mpnet")):
        context -= 2  # Their positions start after the padding token's.
    return {
        "architecture": kind,
        "operation": operation,
        "modalities": {"text", *senses},
        "pooling": _pooling(folder, kind),
        "heads": text.get("num_attention_heads", 0),
        "context": context or text.get("max_target_positions"),
        "chat_template": folder_template(folder),
        "sampling": folder_sampling(folder),
        "vocabulary_size": text.get("vocab_size", 0),
        "hidden_size": text.get("hidden_size", 0),
        "layers": text.get("num_hidden_layers", 0),
        **config_cache(text),
    }


def _pooling(folder: Path, kind: str) -> str:
    given = read_json(folder / "1_Pooling/config.json")
    for name, key in (("cls", "cls_token"), ("last", "lasttoken"), ("mean", "mean_tokens")):
        if given.get(f"pooling_mode_{key}"):
            return name
    # An export seldom keeps that file.
    if not _ENCODERS.search(kind):
        return "last"
    return "cls" if re.search(r"\bbge\b", str(folder).lower()) else "mean"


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
