"""Estimating vLLM's memory, and the flags that hold it to its reservation."""

import math
from typing import Any, NamedTuple

import psutil

from infermux.sdk import (
    LOOPBACK_INTERFACE,
    InvalidModel,
    MemoryEstimate,
    Metadata,
    Placement,
    Variant,
    device_masks,
    our_masks,
    read_json,
)
from infermux_plugins.vllm.options import Options

_MIB = 2**20
# vLLM's API server and engine core, each with torch imported.
HOST_BYTES = 1600 * _MIB
# A GPU runtime's context, which sleeping doesn't free.
ASLEEP_BYTES = 1024 * _MIB
# vLLM keeps one block of its KV cache empty, and a sliding window takes whole blocks.
_SPARE_TOKENS = 512
# Activations are reserved for a batch of this many tokens. vLLM's default is larger only on a card
# with at least `_HUGE_CARD_BYTES`.
_MAX_BATCH_TOKENS = 8192
_HUGE_CARD_BYTES = 160 * 2**30
# The batch of a model with sliding layers, each of which caches every batch in flight. Gemma 4
# does not start unless a batch holds its largest video, which has 2,496 tokens.
_SLIDING_BATCH_TOKENS, _SLIDING_MEDIA_BATCH_TOKENS = 2048, 2560
# vLLM pads sliding layers into groups of one size: Gemma 3 27B's 52 take the room of 60.
_GROUP_PADDING = 1.2
# Recurrent state is always reserved for this many sequences.
_MIN_SEQUENCES = 4
# With prefix caching, each sequence holds two states.
_STATES_PER_SEQUENCE = 2
_MIN_CACHE_BYTES = 64 * _MIB
# The first machine of several holds the embeddings, and may hold a layer more than the others.
_UNEVEN_SHARE = 0.1


class _Cache(NamedTuple):
    """The bytes of the pool that holds the KV cache and the recurrent states."""

    per_token: int
    fixed: int
    # One sequence's recurrent states. `fixed` includes those of `_MIN_SEQUENCES`.
    per_sequence: int
    # The tokens of a batch, if `fixed` depends on them.
    batch_tokens: int | None


def weights_size(variant: Variant, metadata: Metadata) -> int:
    """Return the bytes of the weights that are on this machine."""
    assert variant.weights
    size = sum(file.stat().st_size for file in variant.weights.files)
    if variant.options.head:
        size = math.ceil(size * min(1 / variant.options.nodes + _UNEVEN_SHARE, 1))
    return size * 2 if variant.options.dtype == "float32" else size


def _cache(variant: Variant, metadata: Metadata) -> _Cache:
    options: Options = variant.options
    value_bytes = 4 if options.dtype == "float32" else 2
    batch = _SLIDING_MEDIA_BATCH_TOKENS if len(metadata.modalities) > 1 else _SLIDING_BATCH_TOKENS
    # A batch is in flight for each stage of the pipeline, and another is being scheduled.
    held = metadata.window + batch * ((options.stages or 1) + 1)
    full, sliding = metadata.kv_full, metadata.kv_sliding
    if full:
        sliding = math.ceil(sliding * _GROUP_PADDING)
    if not full or held >= (metadata.context or 0):
        full, sliding = full + sliding, 0
    per_sequence = metadata.state * 4 * _STATES_PER_SEQUENCE
    fixed = (full * _SPARE_TOKENS + sliding * held) * value_bytes + per_sequence * _MIN_SEQUENCES
    return _Cache(full * value_bytes, fixed, per_sequence, batch if sliding else None)


def estimate(variant: Variant, metadata: Metadata) -> MemoryEstimate:
    cache = _cache(variant, metadata)
    # At start-up, vLLM runs its largest batch, and the largest image or clip.
    activations = _MAX_BATCH_TOKENS * metadata.hidden_size * 40
    activations += 512 * _MIB * (len(metadata.modalities) - 1)
    return MemoryEstimate(
        fixed=weights_size(variant, metadata) + activations + cache.fixed,
        per_token=cache.per_token,
        per_device=ASLEEP_BYTES + 512 * _MIB,
        host=HOST_BYTES,
    )


def resources(
    variant: Variant, metadata: Metadata, placement: Placement
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the flags and the environment variables for a placement. Blocks."""
    options: Options = variant.options
    device, cards = placement.devices[0], len(placement.devices)
    flags: dict[str, Any] = {
        "--dtype": options.dtype,
        "--tensor-parallel-size": options.tensor_parallel or cards,
        "--pipeline-parallel-size": options.stages,
        "--max-num-seqs": placement.slots,
    }
    if options.ray:
        flags["--distributed-executor-backend"] = "ray"
        return flags, our_masks() | {"RAY_ADDRESS": options.ray}
    # vLLM's workers talk to each other on ports that would otherwise be open to the network.
    env = device_masks(placement.devices) | {"VLLM_HOST_IP": "127.0.0.1"}
    env["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    if options.head:
        address, _, port = options.head.partition(":")
        flags |= {"--nnodes": options.nodes, "--master-addr": address, "--master-port": port}
        flags["--distributed-executor-backend"] = "mp"
        env |= {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": _interface_with(address)}
    cache, sizes = _cache(variant, metadata), estimate(variant, metadata)
    overhead = sizes.host if device.kind == "cpu" else sizes.per_device
    # What the reservation leaves for the cache, and what the context needs.
    spare = (min(placement.memory) - overhead) * cards - sizes.fixed + cache.fixed
    needed = cache.per_token * (placement.context or 0) + cache.fixed
    cache_bytes = max(needed, spare, _MIN_CACHE_BYTES)
    if cache.per_sequence:
        # vLLM won't start with fewer state blocks than sequences. Extra requests queue inside it.
        flags["--max-num-seqs"] = min(placement.slots, cache_bytes // cache.per_sequence)
    generates = (variant.task or metadata.operation) == "generate"
    if generates:
        huge = device.kind != "cpu" and device.memory >= _HUGE_CARD_BYTES
        flags["--max-num-batched-tokens"] = cache.batch_tokens or (
            _MAX_BATCH_TOKENS if huge else None
        )
    if device.kind == "cpu":
        own_flags, own_env = _for_cpu(options, metadata, placement, cache_bytes)
        return flags | own_flags, env | own_env
    # One share applies to every card. vLLM checks that so much is free, whatever its cache's size.
    pairs = zip(placement.memory, placement.devices, strict=True)
    share = min(size / max(card.memory, 1) for size, card in pairs)
    flags["--gpu-memory-utilization"] = max(math.floor(share * 1000) / 1000, 0.001)
    # Left to measure its cache, vLLM can fail when another program's use of the card changes.
    # vLLM must still measure where the estimate does not apply, as with a smaller `memory`. The
    # margin is for the bytes that are lost as a reservation is divided among cards.
    if generates and spare + _MIB >= needed and _cache_is_predictable(variant, metadata, cards):
        flags["--kv-cache-memory-bytes"] = cache_bytes // cards
    return flags, env


def _interface_with(address: str) -> str:
    for name, assigned in psutil.net_if_addrs().items():
        if any(one.address == address for one in assigned):
            return name
    cause = f"{address} is not an address of this machine."
    raise InvalidModel(cause, "Set `options.head` to the one that the other nodes reach it by.")


def _cache_is_predictable(variant: Variant, metadata: Metadata, cards: int) -> bool:
    """Whether each card holds an equal part of the cache that was estimated."""
    assert variant.weights
    options: Options = variant.options
    if any(word.replace("_", "-").startswith("--gpu-memory-util") for word in options.args):
        return False
    if (options.tensor_parallel or cards) != cards or (options.stages or 1) > 1:
        return False
    if cards == 1:
        return True
    # Cards keep copies of a latent cache, and of KV heads that are too few to share out.
    config = read_json(variant.weights.path / "config.json")
    config = config.get("text_config") or config
    heads = (config.get(key) for key in ("num_key_value_heads", "num_global_key_value_heads"))
    return not metadata.kv_unpacked and all(
        count is None or (isinstance(count, int) and count % cards == 0) for count in heads
    )


def _for_cpu(
    options: Options, metadata: Metadata, placement: Placement, cache_bytes: int
) -> tuple[dict[str, Any], dict[str, str]]:
    device = placement.devices[0]
    sockets = max(device.sockets, 1)
    workers = options.tensor_parallel or (sockets if (metadata.heads or 1) % sockets == 0 else 1)
    flags: dict[str, Any] = {
        "--tensor-parallel-size": workers,
        # This is VLLM_CPU_KVCACHE_SPACE in bytes, not whole gigabytes. Each worker takes it.
        "--kv-cache-memory-bytes": cache_bytes // workers,
    }
    if options.dtype == "auto" and {"amx_bf16", "avx512_bf16"} & set(device.features):
        flags["--dtype"] = "bfloat16"
    env = {"VLLM_CPU_OMP_THREADS_BIND": "auto"}
    if workers == 1:
        # Bound to cores, vLLM would ignore a container's CPU quota and the other engines.
        env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(placement.threads)}
    if metadata.architecture.startswith("gemma4"):
        env["VLLM_CPU_ATTN_SPLIT_KV"] = "0"
    return flags, env
