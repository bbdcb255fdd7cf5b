"""The `options` of a vllm variant."""

from typing import Annotated, Literal

from msgspec import Meta

from infermux.sdk import ServerOptions

Count = Annotated[int, Meta(ge=1)]


class Options(ServerOptions, frozen=True, kw_only=True):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sleep: bool = True
    ray: str | None = None
    tensor_parallel: Count | None = None
    pipeline_parallel: Count | None = None

    @property
    def sleeps(self) -> bool:
        """Sleep mode opens a keyless route that runs code, so it needs the private socket."""
        return self.sleep and self.listen != "port" and not self.ray
