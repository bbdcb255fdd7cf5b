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
# The tokens of a prefill step, and the sequences that the cache is sure to have room for.
_BATCH, _SEQUENCES = 8192, 4


def weights_size(variant: Variant, metadata: Metadata) -> int:
    assert variant.weights
    size = sum(file.stat().st_size for file in variant.weights.files)
    return size * 2 if variant.options.dtype == "float32" else size


def estimate(variant: Variant, metadata: Metadata) -> MemoryEstimate:
    number = 4 if variant.options.dtype == "float32" else 2
    per_token = metadata.kv_full * number
    # Sliding and recurrent layers take their blocks from the same pool, for each sequence.
    windows = metadata.kv_sliding * (_SEQUENCES * metadata.window + _BATCH) * number
    states = metadata.state * _SEQUENCES * 4
    if not per_token or metadata.window >= (metadata.context or 0):
        per_token, windows = per_token + metadata.kv_sliding * number, 0
    # It profiles a batch before it sizes its cache, and the largest image or clip.
    activations = _BATCH * metadata.hidden_size * 40 + 512 * _MIB * (len(metadata.modalities) - 1)
    return MemoryEstimate(
        fixed=weights_size(variant, metadata)
        + activations
        + windows
        + states
        + per_token * _SPARE_TOKENS,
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
    least = sizes.per_token * ((placement.context or 0) + _SPARE_TOKENS)
    spare = placement.memory[0] - sizes.host - sizes.fixed + sizes.per_token * _SPARE_TOKENS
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
