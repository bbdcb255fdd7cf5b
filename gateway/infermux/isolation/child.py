"""The process that runs an isolated engine. A connection is one call; closing it cancels that."""

import asyncio
import contextlib
import faulthandler
import importlib.metadata
import os
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import structs

from infermux import __version__
from infermux.core.devices import Device
from infermux.core.engine import Engine
from infermux.core.errors import EngineFailed, InfermuxError, InvalidModel, OutOfMemory, quote
from infermux.core.model import Model
from infermux.core.operations import Task
from infermux.core.placement import Placement
from infermux.core.request import ReplyProgress, Request
from infermux.core.snapshot_room import SnapshotRoom
from infermux.core.variant import Capabilities, Variant
from infermux.isolation.frames import Call, receive, send
from infermux.registry import GROUP, Plugins
from infermux.registry.engine_check import checked_capabilities, checked_model
from infermux.registry.operations import run_operation, stream_operation
from infermux.system import loop, sockets

_PULSE_SECONDS = 0.25


class Child:
    def __init__(self) -> None:
        self._engine: Engine
        self._model: Model
        self._snapshot_room: SnapshotRoom | None = None
        self._stopped = asyncio.Event()
        self._loaded = contextlib.AsyncExitStack()

    async def serve(self, socket: str) -> None:
        loop.on_terminate(self._stopped.set)
        await sockets.listen(socket, self._connected)
        await self._stopped.wait()
        await self._loaded.aclose()

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            call = asyncio.create_task(self._call(writer, *await receive(reader)))
            try:
                await reader.read(1)
            finally:
                call.cancel()
                await asyncio.gather(call, return_exceptions=True)

    async def _call(self, writer: asyncio.StreamWriter, name: Call, *arguments: Any) -> None:
        """Make one call, and send its result or its error. A stream's items are sent first."""
        calls: dict[Call, Callable[..., Awaitable[object]]] = {
            "choose": self._choose,
            "inspect": self._inspect,
            "count_tokens": lambda variant, request: self._engine.count_tokens(variant, request),
            "open": self._open,
            "generate": lambda request: self._generate(writer, request),
            "run_operation": lambda operation, task: run_operation(self._model, operation, task),
            "stream_operation": lambda operation, task: self._stream(writer, operation, task),
            "voices": lambda: self._model.voices(),
            "sleep": lambda: self._model.sleep(),
            "wake": lambda: self._model.wake(),
            "died": lambda: self._model.died(),
            "use_threads": self._use_threads,
            "use_idle_time": self._use_idle_time,
            "limit_snapshots": self._limit_snapshots,
            "quit": self._quit,
        }
        try:
            answer = await calls[name](*arguments)
        except InfermuxError as error:
            answer = error.fresh()
        except MemoryError:
            answer = OutOfMemory("The model ran out of memory.", "Lower its `context`.")
        except Exception as error:
            traceback.print_exc()
            cause = f"The engine failed: {type(error).__name__}: {quote(str(error), 500)}."
            answer = EngineFailed(cause, "Retry.")
        await send(writer, answer)

    async def _generate(self, writer: asyncio.StreamWriter, request: Request) -> None:
        pulsing = asyncio.create_task(self._pulse(writer, request.progress or ReplyProgress()))
        try:
            async with contextlib.aclosing(self._model.generate(request)) as events:
                async for event in events:
                    await send(writer, event)
        finally:
            pulsing.cancel()

    async def _stream(self, writer: asyncio.StreamWriter, operation: str, task: Task) -> None:
        async with contextlib.aclosing(stream_operation(self._model, operation, task)) as pieces:
            async for piece in pieces:
                await send(writer, piece)

    async def _pulse(self, writer: asyncio.StreamWriter, progress: ReplyProgress) -> None:
        """Report progress that makes no event, as in a long prefill, so that it is not a hang."""
        with contextlib.suppress(ConnectionError):
            while (before := self._model.tokens_written) is not None:
                await asyncio.sleep(_PULSE_SECONDS)
                if self._model.tokens_written != before:
                    await send(writer, progress)

    async def _choose(self, version: str, origin: str, name: str) -> None:
        if version != __version__:
            cause = f"That environment has infermux {__version__}, and the gateway is {version}."
            raise InvalidModel(cause, "Install the same version in both.")
        plugin = importlib.metadata.EntryPoint(name, origin, GROUP).load()
        self._engine = Plugins([plugin], installed=False).engines[name]
        if reason := self._engine.unavailable():
            raise InvalidModel(f"The {name} engine is unavailable in that environment: {reason}")

    async def _inspect(self, variant: Variant, devices: Sequence[Device]) -> Capabilities:
        """Inspect the variant, and ask this environment's build which devices it can use."""
        found = checked_capabilities(self._engine, await self._engine.inspect(variant))
        reasons = [(device.kind, await self._engine.refuses(device)) for device in devices]
        usable = {kind for kind, reason in reasons if not reason}
        refusals = {kind: reason for kind, reason in reasons if reason and kind not in usable}
        return structs.replace(found, refusals=refusals | found.refusals)

    async def _limit_snapshots(self, size_bytes: int) -> None:
        if room := self._snapshot_room:
            room.size = size_bytes
            await asyncio.to_thread(room.trim)

    async def _quit(self) -> None:
        self._stopped.set()

    async def _use_threads(self, count: int) -> None:
        self._model.use_threads(count)

    async def _use_idle_time(self, allowed: bool) -> None:
        self._model.use_idle_time(allowed)

    async def _open(self, variant: Variant, placement: Placement) -> bool:
        """Load the model, and return its `leaves_markup`."""
        self._snapshot_room = placement.snapshots.room
        model = await self._loaded.enter_async_context(self._engine.open(variant, placement))
        self._model = checked_model(self._engine, model)
        return self._model.leaves_markup


def main(socket: str) -> None:
    # A native crash then leaves a stack in the log.
    faulthandler.enable(all_threads=False)
    asyncio.new_event_loop().run_until_complete(Child().serve(socket))
    # An engine's threads may never end.
    os._exit(0)
