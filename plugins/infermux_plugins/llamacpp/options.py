"""The `options` of a llamacpp variant, and one that llama.cpp sets by itself."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.sdk import Placement, Weights, read_header

KvType = Literal["f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]


class Options(Struct, frozen=True):
    gpu_layers: Annotated[int, Meta(ge=-1, le=10_000)] | None = None
    tensor_split: Annotated[tuple[Annotated[float, Meta(ge=0)], ...], Meta(max_length=16)] = ()
    kv_type: KvType = "f16"
    flash_attention: bool | None = None
    swa_full: bool = False
    batch: Annotated[int, Meta(ge=8, le=16_384)] = 512
    speculate: bool = True
    mmap: bool | None = None


def uses_long_rope(weights: Weights, placement: Placement) -> bool:
    """Return whether llama.cpp uses the model's LongRoPE long factors at this context (Phi)."""
    header = read_header(weights.path)
    switch = header.get("{arch}.rope.scaling.original_context_length")
    has_two = len(weights.files) > 1 or any("rope_factors" in t.name for t in header.tensors)
    return bool(has_two and switch and (placement.context or 0) > switch)
