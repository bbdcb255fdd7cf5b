"""The `options` of a litert variant."""

from typing import Annotated

from msgspec import Meta, Struct


class Options(Struct, frozen=True):
    speculative: bool | None = None
    dispatch_libraries: Annotated[str, Meta(min_length=1)] | None = None
