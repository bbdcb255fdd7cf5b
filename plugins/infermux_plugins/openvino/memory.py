"""How much memory OpenVINO takes for a model."""

from infermux.sdk import MemoryEstimate, Metadata, Weights
from infermux_plugins.openvino.options import Options

_MIB = 2**20
# Bytes for each KV cache value. The default is one byte, plus a share of its group's scales.
_KV_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u4": 0.7}
_DEFAULT_KV_BYTES = 1.2
# The kernels and buffers that OpenVINO accumulates for new input lengths, and the index of drafts.
_CPU_GROWTH_BYTES = 64 * _MIB
# Weights of at least this size are mapped even from a file that could be overwritten.
_MIN_MAPPED_BYTES = 2**30


def _size(weights: Weights) -> int:
    return sum(file.stat().st_size for file in weights.files if "tokenizer" not in file.name)


def is_mapped(weights: Weights, options: Options) -> bool:
    """Whether the weights are memory-mapped. If not, they stay in RAM beside a repacked copy."""
    usual = weights.immutable or _size(weights) >= _MIN_MAPPED_BYTES
    wanted = str(options.properties.get("ENABLE_MMAP", usual)).lower() in ("true", "yes", "1")
    return wanted and weights.format in ("openvino", "diffusion")


def estimate(weights: Weights, metadata: Metadata, options: Options) -> MemoryEstimate:
    size, mapped = _size(weights), is_mapped(weights, options)
    precision = str(options.properties.get("KV_CACHE_PRECISION")).lower()
    # OpenVINO's paged cache keeps the whole context for sliding-window layers too.
    numbers = (metadata.kv_unpacked or metadata.kv_full) + metadata.kv_sliding
    return MemoryEstimate(
        fixed=size + options.batch * metadata.hidden_size * 80,
        per_slot=4 * metadata.state,
        per_token=int(numbers * _KV_BYTES.get(precision, _DEFAULT_KV_BYTES)),
        per_device=200 * _MIB,
        cpu_reclaimable=size * mapped,
        host=size * (not mapped) + 220 * _MIB + _CPU_GROWTH_BYTES + 700 * metadata.vocabulary_size,
        measurable=True,
        lazy_context=True,
        cpu_growth=_CPU_GROWTH_BYTES,
    )


def estimate_for_task(weights: Weights, metadata: Metadata, options: Options) -> MemoryEstimate:
    """Estimate for a model that does not generate text, and so has no KV cache."""
    size, mapped = _size(weights), is_mapped(weights, options)
    # Decoding a one-megapixel image keeps about eight sets of activations alive at once.
    image_bytes = (metadata.operation == "generate_image") * metadata.hidden_size * 32 * _MIB
    return MemoryEstimate(
        fixed=size + image_bytes + 100 * _MIB * (metadata.operation == "transcribe"),
        per_token=0 if image_bytes else metadata.hidden_size * 160,
        per_device=200 * _MIB,
        cpu_reclaimable=size * mapped,
        host=size * (not mapped) + 100 * _MIB + _CPU_GROWTH_BYTES,
        # An image model's idle footprint says little about its peak.
        measurable=not image_bytes,
        lazy_context=True,
        cpu_growth=_CPU_GROWTH_BYTES,
    )
