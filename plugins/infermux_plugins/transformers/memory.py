"""How much memory Transformers takes for a model."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from infermux.sdk import InvalidModel, MemoryEstimate, Metadata, Variant
from infermux_plugins.transformers.options import Options, uses_optimum

_MIB = 2**20
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# torch and Transformers, imported, with a large tokenizer.
_PROCESS_BYTES = 500 * _MIB
_ENCODER_BYTES = 512 * _MIB


def estimate(variant: Variant, metadata: Metadata) -> MemoryEstimate:
    """Size a model. Blocks, and raises if a file of weights is truncated."""
    assert variant.weights
    options: Options = variant.options
    size, width = sum(file.stat().st_size for file in variant.weights.files), 2
    if variant.weights.format == "safetensors":
        counts = [pair for file in variant.weights.files for pair in _float_tensors(file)]
        width = _DTYPE_BYTES.get(options.dtype) or max(counts, default=(0, 2))[1]
        size += sum(count * (width - own) for count, own in counts)
    # OpenVINO repacks the weights, and holds them twice while it exports them.
    size *= 2 if uses_optimum(variant) else 1
    ranks = options.tensor_parallel
    return MemoryEstimate(
        fixed=size
        + options.batch * metadata.hidden_size * 80
        + metadata.kv_sliding * (metadata.window + options.batch) * width
        + metadata.state * 4
        + _ENCODER_BYTES * (len(metadata.modalities) > 1)
        # Each process has the embeddings whole.
        + (ranks - 1) * metadata.vocabulary_size * metadata.hidden_size * width,
        per_token=(metadata.kv_unpacked or metadata.kv_full) * width + 4 * options.batch,
        per_device=_PROCESS_BYTES,
        host=_PROCESS_BYTES * (1 if ranks == 1 else ranks + 2),
        lazy_context=True,
    )


def _float_tensors(file: Path) -> list[tuple[int, int]]:
    """Return each unquantised tensor's number of elements, and the bytes of one element."""
    try:
        with safe_open(file, "numpy") as tensors:
            slices = [tensors.get_slice(name) for name in list(tensors.keys())]
            return [
                (math.prod(part.get_shape()), _FLOAT_BYTES[part.get_dtype()])
                for part in slices
                if part.get_dtype() in _FLOAT_BYTES
            ]
    except SafetensorError as error:
        cause = f"{file} is truncated or damaged ({error})."
        raise InvalidModel(cause, "Download or copy it again.") from None
