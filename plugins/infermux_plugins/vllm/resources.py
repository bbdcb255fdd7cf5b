"""What vLLM will take, and the flags that hold it to its reservation."""

import math
from typing import Any

from infermux.sdk import (
    LOOPBACK_INTERFACE,
    MemoryEstimate,
    Metadata,
    Placement,
    Variant,
    device_masks,
    our_masks,
)
from infermux_plugins.vllm.options import Options

_MIB = 2**20
# Its API server and engine core, each with torch imported.
HOST_BYTES = 1600 * _MIB
# A GPU runtime's context, which sleeping doesn't free.
ASLEEP_BYTES = 1024 * _MIB
# It keeps a block of its cache empty, and a sliding window takes whole blocks.
_SPARE_TOKENS = 512
# The tokens of a prefill step, at most and as a rule, and the sequences that have room for a state.
_BATCH, _STEP, _SEQUENCES = 8192, 4096, 4


def weights_size(variant: Variant, metadata: Metadata) -> int:
    assert variant.weights
    size = sum(file.stat().st_size for file in variant.weights.files)
    return size * 2 if variant.options.dtype == "float32" else size


def _cache(variant: Variant, metadata: Metadata) -> tuple[int, int]:
    """The bytes of its KV cache: for each token, and besides."""
    number = 4 if variant.options.dtype == "float32" else 2
    # A sliding layer holds its window and a step of a prefill, in blocks from the same pool.
    full, sliding, held = metadata.kv_full, metadata.kv_sliding, metadata.window + _STEP
    if not full or held >= (metadata.context or 0):
        full, sliding = full + sliding, 0
    besides = (full * _SPARE_TOKENS + sliding * held) * number + metadata.state * _SEQUENCES * 4
    return full * number, besides


def estimate(variant: Variant, metadata: Metadata) -> MemoryEstimate:
    per_token, besides = _cache(variant, metadata)
    # It profiles a batch before it sizes its cache, and the largest image or clip.
    activations = _BATCH * metadata.hidden_size * 40 + 512 * _MIB * (len(metadata.modalities) - 1)
    return MemoryEstimate(
        fixed=weights_size(variant, metadata) + activations + besides,
        per_token=per_token,
        per_device=ASLEEP_BYTES + 512 * _MIB,
        host=HOST_BYTES,
    )


def resources(
    variant: Variant, metadata: Metadata, placement: Placement
) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags and the environment for a placement."""
    options: Options = variant.options
    device, cards = placement.devices[0], len(placement.devices)
    flags: dict[str, Any] = {
        "--dtype": options.dtype,
        "--tensor-parallel-size": options.tensor_parallel or cards,
        "--pipeline-parallel-size": options.pipeline_parallel,
    }
    if options.ray:
        flags["--distributed-executor-backend"] = "ray"
        return flags, our_masks() | {"RAY_ADDRESS": options.ray}
    # Its workers talk among themselves on ports that would be open to the network.
    env = device_masks(placement.devices) | {"VLLM_HOST_IP": "127.0.0.1"}
    env["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    if device.kind != "cpu":
        # One share applies to every card.
        pairs = zip(placement.memory, placement.devices, strict=True)
        share = min(size / max(card.memory, 1) for size, card in pairs)
        flags["--gpu-memory-utilization"] = max(math.floor(share * 1000) / 1000, 0.001)
        return flags, env
    sockets = max(device.sockets, 1)
    workers = options.tensor_parallel or (sockets if (metadata.heads or 1) % sockets == 0 else 1)
    sizes = estimate(variant, metadata)
    per_token, besides = _cache(variant, metadata)
    least = per_token * (placement.context or 0) + besides
    spare = placement.memory[0] - sizes.host - sizes.fixed + besides
    flags["--tensor-parallel-size"] = workers
    # This is VLLM_CPU_KVCACHE_SPACE, in bytes rather than whole gigabytes. Each worker takes it.
    flags["--kv-cache-memory-bytes"] = max(least, spare, 64 * _MIB) // workers
    if options.dtype == "auto" and {"amx_bf16", "avx512_bf16"} & set(device.features):
        flags["--dtype"] = "bfloat16"
    if workers > 1:
        env["VLLM_CPU_OMP_THREADS_BIND"] = "auto"
    else:
        # Bound to cores, it would take no notice of a container's quota or of other engines.
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(placement.threads)}
    if metadata.architecture.startswith("gemma4"):
        env["VLLM_CPU_ATTN_SPLIT_KV"] = "0"
    return flags, env
