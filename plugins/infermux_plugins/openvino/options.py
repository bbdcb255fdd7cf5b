"""The `options` of an openvino variant."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Options(Struct, frozen=True):
    properties: dict[str, str | int | float | bool] = {}
    pipeline: Literal["auto", "batching", "plain"] = "auto"
    batch: Annotated[int, Meta(ge=32, le=16_384)] = 256
    compile_cache: bool = True
