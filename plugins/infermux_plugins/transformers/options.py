"""The `options` of a transformers variant."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.sdk import Variant


class Options(Struct, frozen=True):
    backend: Literal["torch", "openvino"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    trust_remote_code: bool = False
    tensor_parallel: Annotated[int, Meta(ge=1, le=64)] = 1
    batch: Annotated[int, Meta(ge=8, le=65_536)] = 512


def uses_optimum(variant: Variant) -> bool:
    assert variant.weights
    return "openvino" in (variant.options.backend, variant.weights.format)
