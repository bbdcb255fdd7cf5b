"""The `command` engine: any OpenAI-style server, started on demand."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Annotated, get_args

from msgspec import Meta

from infermux.sdk import (
    Capabilities,
    Engine,
    EngineFailed,
    Feature,
    InvalidModel,
    Launch,
    MemoryEstimate,
    Placement,
    ServerEngine,
    ServerModel,
    ServerOptions,
    Variant,
    Workspace,
    device_masks,
    hookimpl,
    operations_for,
)

UrlPath = Annotated[str, Meta(pattern=r"^(/[!-~]*)?\Z")]


class Options(ServerOptions, frozen=True, kw_only=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    model: str | None = None
    base_path: UrlPath = "/v1"
    ready_path: Annotated[str, Meta(pattern=r"^(/[!-~]*|none)?\Z")] | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None

    def __repr__(self) -> str:
        """Leave out an unset `port`, since this text is the key of stored measurements."""
        return super().__repr__().replace(", port=None)", ")")


class CommandEngine(ServerEngine):
    name = "command"
    options = Options
    device_kinds = ("cuda", "rocm", "metal", "intel-gpu", "vulkan", "cpu", "npu")

    async def inspect(self, variant: Variant) -> Capabilities:
        self.program(variant)
        if not (_on_port(variant) or _mentions(variant, "{socket}")):
            raise InvalidModel(
                "The command doesn't say where the server is to listen.",
                "Put {port} or {socket} in `options.command` or `env`, or set `options.port`.",
            )
        return Capabilities(
            operations=operations_for(variant.task),
            modalities=variant.modalities or frozenset({"text"}),
            features=frozenset(get_args(Feature)),
            # The server's memory use is unknown until it has run once.
            memory=MemoryEstimate(fixed=2**30, measurable=True),
            spread="any",
            forward=frozenset(variant.options.forward),
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[ServerModel]:
        async with super().open(variant, placement) as model:
            if _mentions(variant, "llama"):
                await model.ask_for_template()
            yield model

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        options: Options = variant.options
        base = options.base_path.rstrip("/")
        listen = options.listen or ("port" if _on_port(variant) else "socket")
        if options.port:
            _check_free(options.port)
            workspace.port = options.port
        ready_path = options.ready_path or f"{base}/models"
        return Launch(
            env=device_masks(placement.devices),
            model=options.model or variant.model,
            on_socket=listen == "socket",
            base_path=base,
            ready_path="" if ready_path == "none" else ready_path,
        )


def _check_free(port: int) -> None:
    """Raise if the port is in use, since whatever has it would be mistaken for this server."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise EngineFailed(
            f"Port {port} is not free ({error.strerror}).",
            "Stop what has it, or give each model an `options.port` of its own.",
        ) from None


def _on_port(variant: Variant) -> bool:
    return bool(variant.options.port) or _mentions(variant, "{port}")


def _mentions(variant: Variant, text: str) -> bool:
    words = (*variant.options.command, *variant.options.args, *variant.env.values())
    return any(text in word for word in words)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [CommandEngine()]
