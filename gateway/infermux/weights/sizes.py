"""How many numbers a model's KV cache keeps for each token."""

import operator
from collections.abc import Iterable
from typing import Any, TypedDict

from infermux.weights.formats.gguf_header import GgufHeader

_MOST_LAYERS = 4096
# Every Nth layer has full attention. These architectures' GGUFs don't say so themselves.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}


class KvCache(TypedDict):
    kv_full: int
    kv_sliding: int
    window: int


def _totals(layers: Iterable[tuple[int, bool]], window: int) -> KvCache:
    totals = KvCache(kv_full=0, kv_sliding=0, window=window)
    for size, sliding in layers:
        totals["kv_sliding" if sliding and window else "kv_full"] += size
    return totals


def _both(heads: int, size: int) -> int:
    """Keys and values. Multiplying a string from a damaged config would fill the memory."""
    return 2 * operator.index(heads) * operator.index(size)


def gguf_cache(header: GgufHeader) -> KvCache:
    def get(key: str, default: Any = 0, layer: int = 0) -> Any:
        value = header.get(f"{{arch}}.{key}", default)
        return value[layer % len(value)] if isinstance(value, list) else value

    def layer(index: int) -> tuple[int, bool]:
        heads = get("attention.head_count", 0, index)
        every = get("full_attention_interval")
        if not heads or (every and (index + 1) % every):
            return 0, False  # A recurrent layer, whose state doesn't grow.
        pattern = get(
            "attention.sliding_window_pattern", _FULL_EVERY.get(header.architecture), index
        )
        sliding = pattern if isinstance(pattern, bool) else bool(pattern and (index + 1) % pattern)
        size = 0
        # Latent attention keeps one vector for both.
        for part in ("key",) if get("attention.key_length_mla") else ("key", "value"):
            length = get(f"attention.{part}_length", get("embedding_length") // heads)
            size += get(f"attention.{part}_length_swa", length) if sliding else length
        return size * get("attention.head_count_kv", heads, index), sliding

    own = min(get("block_count") - get("attention.shared_kv_layers"), _MOST_LAYERS)
    return _totals(map(layer, range(own)), get("attention.sliding_window"))


def config_cache(config: dict[str, Any]) -> KvCache:
    """The same, from the text part of a Transformers config."""
    heads = config.get("num_attention_heads") or 0
    kv_heads = config.get("num_key_value_heads") or heads
    size = config.get("head_dim") or (heads and config.get("hidden_size", 0) // heads)

    def layer(index: int) -> tuple[int, bool]:
        kind = config["layer_types"][index] if config.get("layer_types") else "full_attention"
        if kind in ("sliding_attention", "chunked_attention"):
            return _both(kv_heads, size), True
        if kind not in ("full_attention", "attention"):
            return 0, False
        wide = config.get("global_head_dim") or size
        return _both(config.get("num_global_key_value_heads") or kv_heads, wide), False

    own = config.get("num_hidden_layers", 0) - (config.get("num_kv_shared_layers") or 0)
    return _totals(map(layer, range(min(own, _MOST_LAYERS))), config.get("sliding_window") or 0)
