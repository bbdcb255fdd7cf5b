"""Llama-family safetensors to GGUF, one tensor at a time and without torch."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import gguf
import ml_dtypes  # noqa: F401  Importing it adds bfloat16 to numpy.
import msgspec
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from infermux.core.errors import InvalidModel, quote
from infermux.weights.convert.llama_cpp import Advance
from infermux.weights.disk import require_space
from infermux.weights.formats.gguf import SAMPLING_KEYS
from infermux.weights.formats.gguf_vocabulary import gguf_vocabulary
from infermux.weights.formats.side_files import folder_sampling, folder_template, read_json

# The GGUF architecture of each class. SmolLM3 is a Llama whose every fourth layer has no rope.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "SmolLM3ForCausalLM": "smollm3",
}
_ROWS_PER_WRITE = 4096
_FETCH_AGAIN = "Download or copy it again."
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class UnsupportedModel(InvalidModel):
    """The model is valid, but this converter does not support its architecture or tokenizer."""


class LlamaConfig(msgspec.Struct):
    architectures: tuple[str, ...]
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=1024)]
    num_attention_heads: Positive
    vocab_size: Annotated[int, msgspec.Meta(gt=0, le=2**22)]
    max_position_embeddings: Positive = 2048
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    tie_word_embeddings: bool = False
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @property
    def architecture(self) -> str:
        return ARCHITECTURES[self.architectures[0]]

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        given = self.rope_parameters or self.rope_scaling or {}
        return {"rope_theta": self.rope_theta, "rope_type": given.get("type", "default"), **given}


def convertible(folder: Path, name: str) -> LlamaConfig:
    """Return the model's config, or raise `UnsupportedModel`. Reads no weights."""
    raw = read_json(folder / "config.json")
    classes = raw.get("architectures")
    if not (isinstance(classes, list) and classes and str(classes[0]) in ARCHITECTURES):
        raise UnsupportedModel(f"{name} is not of the Llama family.")
    try:
        config = msgspec.convert(raw, LlamaConfig)
    except msgspec.ValidationError as error:
        raise InvalidModel(f"{name} has a damaged config.json ({error}).", _FETCH_AGAIN) from None
    rope_pattern = _smollm3_rope_pattern(config)
    if (
        raw.get("quantization_config")
        or config.rope["rope_type"] not in ("default", "linear", "llama3")
        or raw.get("hidden_act", "silu") != "silu"
        or raw.get("no_rope_layers", rope_pattern) != rope_pattern
    ):
        raise UnsupportedModel(
            f"{name} is quantized, or has rope or an activation of another kind."
        )
    try:
        gguf_vocabulary(folder, config.vocab_size)
    except InvalidModel as error:
        raise UnsupportedModel(error.cause) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{name} has a damaged tokenizer.json ({error!r})."
        raise InvalidModel(cause, _FETCH_AGAIN) from None
    return config


def _smollm3_rope_pattern(config: LlamaConfig) -> list[bool]:
    """Whether each layer has rope. llama.cpp runs SmolLM3 with no other pattern."""
    return [layer % 4 != 3 for layer in range(config.num_hidden_layers)]


def convert(
    folder: Path, shards: Sequence[Path], weight_type: str, target: Path, advance: Advance = int
) -> None:
    config = convertible(folder, str(folder))
    with open_writer(folder, target, config.architecture) as writer:
        _add_metadata(writer, folder, config, weight_type)
        # The header lists every tensor, so one pass measures them and a second writes them.
        plan, total_bytes = _plan_tensors(writer, folder, shards, config, Type[weight_type])
        factors = _llama3_factors(config) if config.rope["rope_type"] == "llama3" else None
        if factors is not None:
            name = "rope_freqs.weight"
            writer.add_tensor_info(name, factors.shape, factors.dtype, factors.nbytes)
        require_space(target.parent, total_bytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        # We append the tensors ourselves, because the gguf package loses the cause of a failure.
        with target.open("ab") as out:
            for shard, key, kind in plan:
                out.write(bytes(-out.tell() % writer.data_alignment))
                out.writelines(_tensor_bytes(shard, key, kind, config.head_size))
                advance(min(out.tell() / total_bytes, 1))
            out.write(bytes(-out.tell() % writer.data_alignment))
            if factors is not None:
                out.write(factors.tobytes() + bytes(-factors.nbytes % writer.data_alignment))


@contextlib.contextmanager
def open_writer(folder: Path, target: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """Yield a writer, and report errors in the block as damage to the model in `folder`."""
    try:
        with contextlib.closing(gguf.GGUFWriter(target, architecture)) as writer:
            yield writer
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InvalidModel(f"{folder} is truncated or damaged ({error}).", _FETCH_AGAIN) from None


def add_dimensions(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def _add_metadata(writer: gguf.GGUFWriter, folder: Path, config: LlamaConfig, kind: str) -> None:
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_dimensions(writer, msgspec.structs.asdict(config))
    writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    if config.rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope["factor"])
    for name, value in msgspec.to_builtins(folder_sampling(folder)).items():
        (writer.add_int32 if name == "top_k" else writer.add_float32)(SAMPLING_KEYS[name], value)

    vocabulary = gguf_vocabulary(folder, config.vocab_size)
    for key, value in vocabulary.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    special = gguf.SpecialVocab(folder, n_vocab=config.vocab_size)
    special.chat_template = folder_template(folder)
    ends = read_json(folder / "generation_config.json").get("eos_token_id")
    if isinstance(ends, list):
        others = [token for token in ends if token != special.special_token_ids.get("eos")]
        special.special_token_ids |= zip(("eot", "eom"), others, strict=False)
    if config.architecture == "smollm3":
        # llama.cpp would treat this tokenizer as Llama 3's, and add a BOS token to every text.
        special.add_special_token.setdefault("bos", False)
        writer.add_array("smollm3.attention.rope_pattern", _smollm3_rope_pattern(config))
    special.add_to_gguf(writer, quiet=True)


def _plan_tensors(
    writer: gguf.GGUFWriter, folder: Path, shards: Sequence[Path], config: LlamaConfig, wanted: Type
) -> tuple[list[tuple[Path, str, Type]], int]:
    """Add the tensors to the header. Return each one's shard, key and type, and their bytes."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    if missing := set(index.values()) - {shard.name for shard in shards}:
        raise ValueError(f"{min(missing)} is missing")
    plan: list[tuple[Path, str, Type]] = []
    total = 0
    for shard in shards:
        with safe_open(shard, "numpy") as file:
            for key in file.offset_keys():
                if key.endswith("rotary_emb.inv_freq") or (index and index.get(key) != shard.name):
                    continue
                if not (name := names.get_name(key, try_suffixes=(".weight", ".bias"))):
                    raise ValueError(f"a Llama model has no tensor {quote(key)}")
                shape = file.get_slice(key).get_shape()
                kind = tensor_type(shape, wanted)
                size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
                writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
                plan.append((shard, key, kind))
                total += size
    if lacking := _required_tensors(config) - {key for _, key, _ in plan}:
        raise ValueError(f"it has no tensor {min(lacking)}")
    return plan, total


def _tensor_bytes(shard: Path, key: str, kind: Type, head_size: int) -> Iterator[bytes]:
    with safe_open(shard, "numpy") as file:
        tensor = file.get_tensor(key)
    if re.search(r"\.[qk]_proj\.", key):
        tensor = _interleave(tensor, head_size)
    for start in range(0, len(tensor), _ROWS_PER_WRITE):
        rows = tensor[start : start + _ROWS_PER_WRITE].astype(np.float32)
        yield gguf.quants.quantize(rows, kind).tobytes()


def _required_tensors(config: LlamaConfig) -> set[str]:
    parts = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    parts += ["input_layernorm", "post_attention_layernorm"]
    names = [f"model.layers.{n}.{part}" for n in range(config.num_hidden_layers) for part in parts]
    names += ["model.embed_tokens", "model.norm"] + ["lm_head"] * (not config.tie_word_embeddings)
    return {f"{name}.weight" for name in names}


def tensor_type(shape: Sequence[int], wanted: Type) -> Type:
    if len(shape) == 1:
        return Type.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if shape[-1] % block == 0 else Type.F16


def _interleave(tensor: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Reorder Q or K rows for rope: Transformers pairs i with i + half, llama.cpp with i + 1."""
    half = head_size // 2
    order = np.column_stack((np.arange(half), np.arange(half, head_size))).ravel()
    heads = np.arange(0, len(tensor), head_size)
    return np.take(tensor, (heads[:, None] + order).ravel(), axis=0)


def _llama3_factors(config: LlamaConfig) -> NDArray[np.float32]:
    """Return Llama 3.1's rope factors: `factor` for long wavelengths, falling to 1 for short."""
    rope = config.rope
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    wavelengths = 2 * math.pi * rope["rope_theta"] ** exponents
    turns = rope.get("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.get("factor", 8.0)), dtype=np.float32)
