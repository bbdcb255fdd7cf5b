"""The `options` of an executorch variant."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Options(Struct, frozen=True):
    # On this machine.
    batch: Annotated[int, Meta(ge=1, le=16_384)] = 256
    # On a phone.
    runner: str | None = None
    libraries: str | None = None
    decoder_model_version: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")] | None = None
    eval_mode: Literal["kv", "hybrid"] | None = None
    shared_buffer: bool = False
