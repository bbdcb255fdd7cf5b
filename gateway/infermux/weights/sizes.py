"""How many numbers a model keeps for a sequence, by the kind of each layer."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from infermux.weights.formats.gguf_header import GgufHeader

_MOST_LAYERS = 4096
# Every Nth layer has full attention. These architectures' files need not say so themselves.
_FULL_EVERY = {
    **dict.fromkeys(("gemma2", "gpt-oss", "gpt_oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
    "gemma3_text": 6,
}
_RECURRENT_BETWEEN = dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), 4)
# With no `layer_types`, these have their window in every layer.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")


class LayerCache(NamedTuple):
    """The numbers that a layer keeps: for each token, and for a whole sequence."""

    kv: int = 0
    # True if it keeps `kv` only within the model's window.
    sliding: bool = False
    state: int = 0


class Totals(TypedDict):
    kv_full: int
    kv_sliding: int
    window: int
    state: int


def _totals(layers: Sequence[LayerCache], window: int) -> Totals:
    sliding = sum(layer.kv for layer in layers if layer.sliding)
    full, state = sum(layer.kv for layer in layers) - sliding, sum(one.state for one in layers)
    return Totals(kv_full=full, kv_sliding=sliding, window=window, state=state)


def _product(*factors: int) -> int:
    """Multiplying a string from a damaged file would fill the memory."""
    result = 1
    for factor in factors:
        result *= operator.index(factor)
    return result


def _state(kernel: int, inner: int, groups: int, size: int) -> int:
    """Of a Mamba or DeltaNet layer: what its convolution looks back on, and its matrix."""
    return _product(max(kernel - 1, 0), inner + _product(2, groups, size)) + _product(size, inner)


def gguf_cache(header: GgufHeader) -> Totals:
    return _totals(layer_caches(header), header.get("{arch}.attention.sliding_window", 0))


def layer_caches(header: GgufHeader) -> list[LayerCache]:
    """One for each of a GGUF's blocks."""

    def get(key: str, default: Any = 0, layer: int = 0) -> Any:
        value = header.get(f"{{arch}}.{key}", default)
        return value[layer % len(value)] if isinstance(value, list) else value

    width, count = get("embedding_length"), min(get("block_count"), _MOST_LAYERS)
    own = count - get("attention.shared_kv_layers") - get("nextn_predict_layers")
    ssm = (get(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "group_count", "state_size"))
    state = _state(*ssm) + _product(width, max(get("shortconv.l_cache") - 1, 0))
    state += _product(width, get("wkv.head_size") + get("token_shift_count"))
    if size := get("kda.head_dim"):
        heads = get("attention.head_count")
        state = _state(get("ssm.conv_kernel", 4), _product(heads, size), heads, size)
    # Some hybrids have attention and a recurrent layer in one block.
    mixers = {
        int(parts[1])
        for parts in (tensor.name.split(".") for tensor in header.tensors)
        if parts[0] == "blk" and parts[2].startswith(("ssm_", "shortconv", "time_mix"))
    }

    def layer(index: int) -> LayerCache:
        heads = get("attention.head_count", 0, index)
        kv_heads = get("attention.head_count_kv", heads, index)
        every = get("full_attention_interval", _RECURRENT_BETWEEN.get(header.architecture))
        if index >= own:
            return LayerCache()
        if not (heads and kv_heads) or (every and (index + 1) % every):
            # Some of Nemotron's blocks are only a feed-forward network.
            plain = header.architecture.startswith("nemotron_h") and get(
                "feed_forward_length", 0, index
            )
            return LayerCache(state=0 if plain else state)
        pattern = get(
            "attention.sliding_window_pattern", _FULL_EVERY.get(header.architecture), index
        )
        sliding = pattern if isinstance(pattern, bool) else bool(pattern and (index + 1) % pattern)
        sliding, size = sliding and bool(get("attention.sliding_window")), 0
        # Latent attention keeps one vector for both.
        for part in ("key",) if get("attention.key_length_mla") else ("key", "value"):
            length = get(f"attention.{part}_length", width // heads)
            size += get(f"attention.{part}_length_swa", length) if sliding else length
        return LayerCache(_product(size, kv_heads), sliding, state * (index in mixers))

    return [layer(index) for index in range(count)]


def config_cache(config: dict[str, Any]) -> Totals:
    """The same, from the text part of a Transformers config."""

    def first(*keys: str) -> Any:
        return next((config[key] for key in keys if config.get(key)), 0)

    heads, width = first("num_attention_heads"), first("hidden_size")
    kv_heads = first("num_key_value_heads") or heads
    size = first("head_dim", "attention_head_dim") or (heads and width // heads)
    full = _product(
        2, first("num_global_key_value_heads") or kv_heads, first("global_head_dim") or size
    )
    if rank := first("kv_lora_rank"):
        full = _product(rank + first("qk_rope_head_dim"))
    if delta := first("linear_num_value_heads"):
        inner, keys = _product(delta, first("linear_value_head_dim")), first("linear_num_key_heads")
        state = _state(first("linear_conv_kernel_dim"), inner, keys, first("linear_key_head_dim"))
    else:
        inner = _product(first("mamba_num_heads"), first("mamba_head_dim"))
        state = _state(
            first("mamba_d_conv", "conv_kernel"),
            inner or _product(first("mamba_expand", "expand"), width),
            first("mamba_n_groups", "n_groups"),
            first("mamba_d_state", "ssm_state_size", "state_size"),
        )
    window = 0 if config.get("use_sliding_window") is False else first("sliding_window")
    kinds = {
        "full": LayerCache(full),
        "sliding": LayerCache(_product(2, kv_heads, size), bool(window)),
        "recurrent": LayerCache(state=state + _product(width, first("conv_L_cache"))),
        "none": LayerCache(),
    }
    own = min(first("num_hidden_layers") - first("num_kv_shared_layers"), _MOST_LAYERS)
    return _totals([kinds[_layer_kind(config, index)] for index in range(own)], window)


def unpacked_cache(config: dict[str, Any]) -> int:
    """The numbers for a token where latent attention is cached as whole heads, or else 0."""
    if not config.get("kv_lora_rank"):
        return 0
    head = sum(config.get(f"{part}_head_dim") or 0 for part in ("qk_nope", "qk_rope", "v"))
    return _product(config.get("num_hidden_layers", 0), config.get("num_attention_heads", 0), head)


def _layer_kind(config: dict[str, Any], index: int) -> str:
    """Each family has its own way to say it."""
    model = config.get("model_type", "")
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if listed := config.get(key):
            name = listed[index]
            if name in ("sliding_attention", "chunked_attention"):
                return "sliding"
            if name in ("linear_attention", "mamba", "conv", "M"):
                return "recurrent"
            return "none" if name in ("-", "E", "mlp", "moe") else "full"
    if every := config.get("full_attention_interval"):
        return "recurrent" if (index + 1) % every else "full"
    if listed := config.get("full_attn_idxs") or config.get("attn_layer_indices"):
        return "full" if index in listed else "recurrent"
    if every := config.get("attn_layer_period"):
        return "full" if index % every == config.get("attn_layer_offset") else "recurrent"
    if every := config.get("sliding_window_pattern") or _FULL_EVERY.get(model):
        return "sliding" if isinstance(every, int) and (index + 1) % every else "full"
    if not config.get("num_attention_heads"):
        return "recurrent"
    return "sliding" if model in _ALL_SLIDING else "full"
