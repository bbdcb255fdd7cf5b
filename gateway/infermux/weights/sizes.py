"""The size of a model's KV cache and recurrent state, in elements (not bytes), by layer."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from infermux.weights.formats.gguf_header import GgufHeader

_MAX_LAYERS = 4096
# Every Nth layer has full attention, and the rest a sliding window. These architectures' files may
# leave N out.
_SWA_INTERVALS = {
    **dict.fromkeys(("gemma2", "gpt-oss", "gpt_oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
    "gemma3_text": 6,
}
# The same, where the other layers are recurrent.
_HYBRID_INTERVALS = dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), 4)
# Without `layer_types`, these model types have a sliding window in every layer.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")


class LayerCache(NamedTuple):
    """The elements that a layer caches: `kv` for each token, and `state` for each sequence."""

    kv: int = 0
    # True if `kv` is kept only for the tokens in the sliding window.
    sliding: bool = False
    state: int = 0


class CacheTotals(TypedDict):
    kv_full: int
    kv_sliding: int
    window: int
    state: int


def _totals(layers: Sequence[LayerCache], window: int) -> CacheTotals:
    sliding = sum(layer.kv for layer in layers if layer.sliding)
    full, state = sum(layer.kv for layer in layers) - sliding, sum(one.state for one in layers)
    return CacheTotals(kv_full=full, kv_sliding=sliding, window=window, state=state)


def _product(*factors: int) -> int:
    """Multiply integers only. A string from a damaged file, multiplied, would fill the memory."""
    return math.prod(map(operator.index, factors))


def _ssm_state(kernel: int, inner: int, groups: int, size: int) -> int:
    """Count a Mamba or DeltaNet layer's state: its convolution's history plus its matrix."""
    return _product(max(kernel - 1, 0), inner + _product(2, groups, size)) + _product(size, inner)


def gguf_cache(header: GgufHeader) -> CacheTotals:
    return _totals(layer_caches(header), header.get("{arch}.attention.sliding_window", 0))


def layer_caches(header: GgufHeader) -> list[LayerCache]:
    """Return the cache size of each of a GGUF's blocks."""

    def get(key: str, default: Any = 0, layer: int = 0) -> Any:
        value = header.get(f"{{arch}}.{key}", default)
        return value[layer % len(value)] if isinstance(value, list) else value

    arch = header.architecture
    width, count = get("embedding_length"), min(get("block_count"), _MAX_LAYERS)
    cached_layers = count - get("attention.shared_kv_layers") - get("nextn_predict_layers")
    ssm = (get(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "group_count", "state_size"))
    state = _ssm_state(*ssm) + _product(width, max(get("shortconv.l_cache") - 1, 0))
    state += _product(width, get("wkv.head_size") + get("token_shift_count"))
    if size := get("kda.head_dim"):
        heads = get("attention.head_count")
        state = _ssm_state(get("ssm.conv_kernel", 4), _product(heads, size), heads, size)
    # Some hybrids have attention and a recurrent layer in one block.
    recurrent_blocks = {
        int(parts[1])
        for parts in (tensor.name.split(".") for tensor in header.tensors)
        if parts[0] == "blk" and parts[2].startswith(("ssm_", "shortconv", "time_mix"))
    }

    def layer(index: int) -> LayerCache:
        heads = get("attention.head_count", 0, index)
        kv_heads = get("attention.head_count_kv", heads, index)
        interval = get("full_attention_interval", _HYBRID_INTERVALS.get(arch))
        if index >= cached_layers:
            return LayerCache()
        if not (heads and kv_heads) or (interval and (index + 1) % interval):
            # Some of Nemotron's blocks are only a feed-forward network.
            is_ffn_only = arch.startswith("nemotron_h") and get("feed_forward_length", 0, index)
            return LayerCache(state=0 if is_ffn_only else state)
        pattern = get("attention.sliding_window_pattern", _SWA_INTERVALS.get(arch), index)
        sliding = pattern if isinstance(pattern, bool) else bool(pattern and (index + 1) % pattern)
        sliding = sliding and bool(get("attention.sliding_window"))
        size = 0
        # Latent attention (MLA) caches one vector for both the key and the value.
        for part in ("key",) if get("attention.key_length_mla") else ("key", "value"):
            length = get(f"attention.{part}_length", width // heads)
            size += get(f"attention.{part}_length_swa", length) if sliding else length
        return LayerCache(_product(size, kv_heads), sliding, state * (index in recurrent_blocks))

    return [layer(index) for index in range(count)]


def config_cache(config: dict[str, Any]) -> CacheTotals:
    """Total the cache sizes of a model's layers, from the text part of a Transformers config."""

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
        state = _ssm_state(
            first("linear_conv_kernel_dim"), inner, keys, first("linear_key_head_dim")
        )
    else:
        inner = _product(first("mamba_num_heads"), first("mamba_head_dim"))
        state = _ssm_state(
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
    cached_layers = min(first("num_hidden_layers") - first("num_kv_shared_layers"), _MAX_LAYERS)
    return _totals([kinds[_layer_kind(config, index)] for index in range(cached_layers)], window)


def unpacked_cache(config: dict[str, Any]) -> int:
    """Count the elements per token if latent attention is cached as full heads. 0 without MLA."""
    if not config.get("kv_lora_rank"):
        return 0
    head = sum(config.get(f"{part}_head_dim") or 0 for part in ("qk_nope", "qk_rope", "v"))
    return _product(config.get("num_hidden_layers", 0), config.get("num_attention_heads", 0), head)


def _layer_kind(config: dict[str, Any], index: int) -> str:
    """Classify a layer as "full", "sliding", "recurrent" or "none". Families use different keys."""
    model = config.get("model_type", "")
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if listed := config.get(key):
            name = listed[index]
            if name in ("sliding_attention", "chunked_attention"):
                return "sliding"
            if name in ("linear_attention", "mamba", "conv", "M"):
                return "recurrent"
            return "none" if name in ("-", "E", "mlp", "moe") else "full"
    if interval := config.get("full_attention_interval"):
        return "recurrent" if (index + 1) % interval else "full"
    if listed := config.get("full_attn_idxs") or config.get("attn_layer_indices"):
        return "full" if index in listed else "recurrent"
    if interval := config.get("attn_layer_period"):
        return "full" if index % interval == config.get("attn_layer_offset") else "recurrent"
    if interval := config.get("sliding_window_pattern") or _SWA_INTERVALS.get(model):
        return "sliding" if isinstance(interval, int) and (index + 1) % interval else "full"
    if not config.get("num_attention_heads"):
        return "recurrent"
    return "sliding" if model in _ALL_SLIDING else "full"
