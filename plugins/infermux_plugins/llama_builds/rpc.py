"""llama.cpp's RPC, as the `DeviceSharing` of both its engines."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence

from infermux.sdk import Device, EngineFailed, device_masks, installation
from infermux.sdk.unstable import (
    DeviceServer,
    DeviceSharing,
    Process,
    driver_variables,
    private_workspace,
    supervise,
)
from infermux_plugins.llama_builds.cards import device_names, needs_addresses
from infermux_plugins.llama_builds.pins import INSTALL
from infermux_plugins.llama_builds.program import ProgramInspector

# What stays in system memory under `Split.output_in_ram`. A model may use its embeddings as output.
OUTPUT_TENSORS = r"^(output|token_embd)\.weight$"
# A client aborts when its server is lost, and would first run a debugger on itself.
CLIENT_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1"}
_SERVER_ENVIRONMENT = CLIENT_ENVIRONMENT | {
    # RDMA would carry the connection round the gateways.
    "GGML_RPC_NO_RDMA": "1",
    # Its threads must not spin for long while the next machine has the token.
    "GOMP_SPINCOUNT": "10000",
}
_PROGRAM = "ggml-rpc-server"
# A driver may first have to compile the kernels for its card.
_START_TIMEOUT_SECONDS = 300


class _RpcServer(DeviceServer):
    def __init__(self, process: Process, port: int) -> None:
        self._process, self.process_log, self.port = process, process.log, port

    async def listens(self) -> bool:
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        except OSError:
            return False
        writer.close()
        return True

    async def died(self) -> str:
        return await self._process.died(math.inf)


class LlamaRpc:
    """Implements `DeviceSharing`, whose docstrings describe these methods."""

    name: str
    # A request begins with its command, and then its length as 64 bits.
    request_header_bytes = 9

    @property
    def device_sharing(self) -> DeviceSharing:
        return self

    def request_body_bytes(self, header: bytes) -> int:
        return int.from_bytes(header[1:], "little")

    def sharing_build(self) -> str | None:
        """The protocol's own check lets builds through whose operations differ, so be stricter."""
        found = installation(self.name)
        if not (found and found.report and found.program(_PROGRAM).is_file()):
            return None
        return f"llama.cpp {found.report.version} ({found.report.commit[:7]})"

    @contextlib.asynccontextmanager
    async def serve_devices(
        self, devices: Sequence[Device], threads: int
    ) -> AsyncIterator[DeviceServer]:
        if not (found := installation(self.name)):
            raise EngineFailed("llama.cpp is no longer installed.", f"Run {INSTALL}.")
        cards = [device for device in devices if device.kind != "cpu"]
        masks = device_masks(cards)
        names = await _names_of(cards, [str(found.program("llama-server"))], masks)
        listed = ",".join(names.get(device.id, "CPU") for device in devices)
        env = driver_variables() | masks | _SERVER_ENVIRONMENT
        with private_workspace() as workspace:
            command = [str(found.program(_PROGRAM)), "--device", listed, "--threads", str(threads)]
            command += ["--host", "127.0.0.1", "--port", str(workspace.port)]
            async with supervise(_PROGRAM, command, workspace, env=env, inherits=False) as process:
                server = _RpcServer(process, workspace.port)
                await process.until_ready(server.listens, _START_TIMEOUT_SECONDS)
                yield server


async def _names_of(
    cards: Sequence[Device], program: list[str], masks: dict[str, str]
) -> dict[str, str]:
    """Return llama.cpp's name for each card, by its id."""
    if not cards:
        return {}
    inspector = ProgramInspector()
    listed = await inspector.devices(program, masks)
    addresses = await inspector.addresses(program, masks) if needs_addresses(cards, listed) else {}
    names = device_names(cards, listed, {}, addresses)
    return {card.id: name for card, name in zip(cards, names, strict=True)}
