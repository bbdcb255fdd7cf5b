"""The `options` of a llama-server variant."""

from typing import Annotated

import msgspec
from msgspec import Meta

from infermux.sdk import ServerOptions
from infermux_plugins.llamacpp.options import KvType


class Options(ServerOptions, frozen=True, kw_only=True):
    gpu_layers: Annotated[int, Meta(ge=-1, le=10_000)] = -1
    kv_type: KvType = "f16"
    parallel: Annotated[int, Meta(ge=1, le=256)] = 4
    device_names: dict[str, str] = msgspec.field(default_factory=dict)
    speculate: bool | None = None

    def __repr__(self) -> str:
        """Leave out an unset `speculate`, since this text keys snapshots and measurements."""
        return super().__repr__().replace(", speculate=None)", ")")
