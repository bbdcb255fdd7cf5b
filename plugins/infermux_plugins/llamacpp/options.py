"""The `options` of a llamacpp variant, and the settings that follow from them."""

import platform
from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.sdk import Placement, Weights, read_header

PLAIN_STEP = 128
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


def plain_attention(weights: Weights, options: Options) -> bool:
    """Whether a build for the CPU alone should leave flash attention off.

    There, it is slow for under 64 tokens: for every token of a reply, and for a short next turn.
    Without it, a step's scores take memory, so steps are `PLAIN_STEP` tokens. That is too few for
    an image, for experts, and for the slack by which a sliding window can be rewound.
    """
    header = read_header(weights.path)
    unsuited = (
        header.get(f"{{arch}}.{key}") for key in ("expert_count", "attention.sliding_window")
    )
    if options.flash_attention is not None or weights.projector or any(unsuited):
        return False
    return options.kv_type == "f16" and platform.machine() == "x86_64"


def long_rope(weights: Weights, placement: Placement) -> bool:
    """Whether this window makes llama.cpp rotate keys by a model's other factors, as for Phi."""
    header = read_header(weights.path)
    switch = header.get("{arch}.rope.scaling.original_context_length")
    has_two = len(weights.files) > 1 or any("rope_factors" in t.name for t in header.tensors)
    return bool(has_two and switch and (placement.context or 0) > switch)
