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
    # The machines that share the model's layers, and the address at which the others join this one.
    nodes: Count = 1
    head: Annotated[str, Meta(pattern=r"^\d+(\.\d+){3}:\d{1,5}\Z")] | None = None

    def __post_init__(self) -> None:
        if (self.nodes > 1) != bool(self.head) or (self.head and self.ray):
            raise ValueError(
                'give `nodes` and `head` together, as in "10.0.0.1:29501", and no `ray`'
            )

    @property
    def stages(self) -> int | None:
        """The stages of the pipeline. By default each machine is one."""
        return self.pipeline_parallel or (self.nodes if self.head else None)

    @property
    def sleeps(self) -> bool:
        """Sleep mode opens a keyless route that runs code, so it needs the private socket."""
        return self.sleep and self.listen != "port" and not (self.ray or self.head)
