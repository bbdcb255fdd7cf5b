"""The `options` of a piper variant."""

from typing import Annotated

from msgspec import Meta, Struct

Scale = Annotated[float, Meta(ge=0, le=2)]


class Options(Struct, frozen=True):
    speaker: str | None = None
    noise_scale: Scale | None = None
    noise_w: Scale | None = None
