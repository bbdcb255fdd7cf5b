"""How much memory OpenVINO takes for a model."""

from infermux.sdk import MemoryEstimate, Metadata, Weights
from infermux_plugins.openvino.options import Options

_MIB = 2**20
# The default is a byte for each number, plus the scales that go with each group of them.
_KV_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u4": 0.7}
_DEFAULT_KV_BYTES = 1.2
# The kernels and buffers that it gathers as it meets inputs of new lengths.
_CPU_GROWTH = 64 * _MIB


def estimate(weights: Weights, metadata: Metadata, options: Options) -> MemoryEstimate:
    size = sum(file.stat().st_size for file in weights.files if "tokenizer" not in file.name)
    precision = str(options.properties.get("KV_CACHE_PRECISION")).lower()
    # Its paged cache keeps the whole context for sliding-window layers too.
    numbers = metadata.kv_full + metadata.kv_sliding
    return MemoryEstimate(
        fixed=size + options.batch * metadata.hidden_size * 80,
        per_token=int(numbers * _KV_BYTES.get(precision, _DEFAULT_KV_BYTES)),
        per_device=200 * _MIB,
        # It keeps the weights as it read them, beside the copy that it repacks for the device.
        host=size + 220 * _MIB + _CPU_GROWTH + 700 * metadata.vocabulary_size,
        measurable=True,
        lazy_context=True,
        cpu_growth=_CPU_GROWTH,
    )


def estimate_for_task(weights: Weights, metadata: Metadata) -> MemoryEstimate:
    """For a model that embeds, reranks or transcribes, and so keeps no cache."""
    size = sum(file.stat().st_size for file in weights.files if "tokenizer" not in file.name)
    return MemoryEstimate(
        fixed=size + 100 * _MIB * (metadata.operation == "transcribe"),
        per_token=metadata.hidden_size * 80,
        per_device=200 * _MIB,
        host=size + 100 * _MIB + _CPU_GROWTH,
        measurable=True,
        lazy_context=True,
        cpu_growth=_CPU_GROWTH,
    )
