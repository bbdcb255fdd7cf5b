"""How much memory llama.cpp takes for a model."""

from msgspec import structs

from infermux.sdk import MemoryEstimate, Metadata, Weights, read_metadata
from infermux_plugins.llamacpp.options import Options

_MIB = 2**20
# The buffers for encoding one image.
_ENCODER_BYTES = 128 * _MIB
_KV_BITS = {"f32": 32, "f16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}


def estimate(
    weights: Weights, metadata: Metadata, options: Options, *, generates: bool = True
) -> MemoryEstimate:
    size = sum(file.stat().st_size for file in weights.files)
    number = _KV_BITS[options.kv_type] / 8
    sliding = 0 if options.swa_full else metadata.kv_sliding
    # Layers that are not offloaded stay in system memory.
    layers = metadata.layers + 1
    offloaded = layers if options.gpu_layers in (None, -1) else options.gpu_layers or 0
    kept_back = size * max(layers - offloaded, 0) // layers
    size += weights.projector.stat().st_size + _ENCODER_BYTES if weights.projector else 0
    if not generates:
        # A whole input is one batch.
        per_token = metadata.hidden_size * 60 + (metadata.context or 0) * 8
        host = kept_back + 20 * _MIB + 350 * metadata.vocabulary_size
        return MemoryEstimate(
            fixed=size - kept_back, per_token=per_token, per_device=300 * _MIB, host=host
        )
    activations = options.batch * metadata.hidden_size * 40
    return MemoryEstimate(
        fixed=size - kept_back + activations + int(sliding * options.batch * number),
        per_slot=int(sliding * metadata.window * number),
        # A token of context also has a place in the attention mask of each token in a batch.
        per_token=int((metadata.kv_full + metadata.kv_sliding - sliding) * number)
        + 2 * options.batch,
        # A GPU runtime's own memory, and room for a batch of logits.
        per_device=300 * _MIB + 4 * options.batch * metadata.vocabulary_size,
        host=kept_back + 20 * _MIB + 350 * metadata.vocabulary_size,
        measurable=True,
    )


def with_draft(memory: MemoryEstimate, draft: Weights | None, options: Options) -> MemoryEstimate:
    """Add a draft model, which has one sequence in a context of the same size. Blocks."""
    if draft is None:
        return memory
    more = estimate(draft, read_metadata(draft), options)
    return structs.replace(
        memory,
        fixed=memory.fixed + more.fixed + more.per_slot,
        per_token=memory.per_token + more.per_token,
        host=memory.host + more.host,
    )
