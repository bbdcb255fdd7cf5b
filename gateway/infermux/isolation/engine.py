"""The gateway's side: an engine that passes every call to the real one, in a child."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec import structs

from infermux import __version__
from infermux.core.builds import OWN_PYTHON
from infermux.core.devices import Device
from infermux.core.engine import (
    Capabilities,
    Engine,
    Model,
    Placement,
    TokenCounter,
    Variant,
    not_on,
)
from infermux.core.errors import EngineFailed, InfermuxError, InvalidModel
from infermux.core.events import Event, Started
from infermux.core.operations import Task
from infermux.core.paths import cache_dir
from infermux.core.request import Request
from infermux.isolation.frames import PULSE, receive, send
from infermux.runtime.process.environment import our_masks
from infermux.runtime.process.supervisor import Process, Workspace, private_workspace, supervise
from infermux.system import sockets
from infermux.system.processes import SIGNALS_ARE_SURE

# A second interpreter, with the sdk imported.
_CHILD_BYTES = 70 * 2**20
_START_SECONDS, _LOAD_SECONDS = 120, 900
# A model may have gigabytes of state to save as it unloads.
_STOP_SECONDS, _TRIM_SECONDS = 30, 5
# Another environment's own packages come first. With the same Python, ours make up for the rest.
_BOOTSTRAP = """
import sys
socket, version, *ours = sys.argv[1:]
if version == sys.implementation.cache_tag:
    sys.path += [path for path in ours if path not in sys.path]
from infermux.isolation.child import main
main(socket)
"""


def with_child(found: Capabilities) -> Capabilities:
    """With the memory that the process itself takes."""
    memory = structs.replace(found.memory, host=found.memory.host + _CHILD_BYTES)
    return structs.replace(found, memory=memory)


def _portable(variant: Variant) -> Variant:
    """Without the classes that the child may be unable to import. It then uses its own plugins'."""
    if not variant.python:
        return structs.replace(
            variant, tool_syntaxes=tuple(filter(_importable, variant.tool_syntaxes))
        )
    weights, draft = (
        w and structs.replace(w, reader=None) for w in (variant.weights, variant.draft)
    )
    return structs.replace(variant, weights=weights, draft=draft, tool_syntaxes=())


def _importable(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ != "__main__" and getattr(module, kind.__qualname__, None) is kind


class Isolated(Engine):
    """`origin` is the plugin's entry point, and `devices` lists what the gateway sees."""

    hosting = "child"

    def __init__(
        self, engine: Engine, origin: str, devices: Callable[[], Iterable[Device]] = tuple
    ) -> None:
        self.name, self.formats = engine.name, engine.formats
        self.options, self.device_kinds = engine.options, engine.device_kinds
        self.last_resort, self.not_on = engine.last_resort, not_on(engine)
        self.unavailable = engine.unavailable  # type: ignore[method-assign]
        self.counts_tokens = isinstance(engine, TokenCounter)
        self._origin = origin
        self._devices = devices

    async def inspect(self, variant: Variant) -> Capabilities:
        # For the gateway's own environment, the inventory has already asked about each device.
        devices = [d for d in self._devices() if variant.python and d.kind in self.device_kinds]
        async with self._child(variant) as child:
            return with_child(await child.load("inspect", _portable(variant), devices))

    async def count_apart(self, variant: Variant, request: Request) -> int:
        async with self._child(variant) as child:
            return await child.count_apart(variant, request)

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        async with self._child(variant) as child:
            child.snapshot_budget = placement.snapshots.memory
            child.leaves_markup = await child.load("open", _portable(variant), placement)
            yield child

    @contextlib.asynccontextmanager
    async def _child(self, variant: Variant) -> AsyncIterator["_Child"]:
        python = str(variant.python or sys.executable)
        if not os.access(python, os.X_OK):
            raise InvalidModel(f"{python} is not a program that can be run.", "Correct `python`.")
        # The child has another working folder.
        paths = [str(Path.cwd() / path) for path in sys.path if path]
        env = our_masks() | variant.env
        if not variant.python and os.environ.get("PYTHONPATH"):
            # Otherwise it could import another copy of infermux than the one that is running.
            env.setdefault("PYTHONPATH", os.pathsep.join(paths))
        if variant.python:
            env[OWN_PYTHON] = "1"
        if os.environ.get("INFERMUX_HOME"):
            env["INFERMUX_HOME"] = str(cache_dir().parent)
        with private_workspace() as workspace:
            command = [python, "-P", "-c", _BOOTSTRAP, str(workspace.socket)]
            command += [sys.implementation.cache_tag or "", *paths]
            async with supervise(
                f"The {self.name} process", command, workspace, env=env, stop_timeout=_STOP_SECONDS
            ) as process:
                child = _Child(workspace, process, variant.hang_timeout)
                await process.until_ready(child.listens, _START_SECONDS)
                await child.load("choose", __version__, self._origin, self.name)
                try:
                    yield child
                finally:
                    if not SIGNALS_ARE_SURE:
                        await child.quit()


class _Child(Model):
    def __init__(self, workspace: Workspace, process: Process, hang_timeout: float) -> None:
        self._socket = workspace.socket
        self.process, self.process_log = process, process.log
        self._hang_timeout = hang_timeout
        self._threads = 0
        # The most memory that its snapshots may ever take, and what it was last told.
        self.snapshot_budget, self._snapshot_room = 0, -1
        self._telling: asyncio.Task[None] | None = None

    def use_threads(self, count: int) -> None:
        async def tell() -> None:
            told = 0
            with contextlib.suppress(InfermuxError):
                while told != self._threads:
                    await self._aside("use_threads", told := self._threads)

        changed, self._threads = count != self._threads, count
        if changed and (self._telling is None or self._telling.done()):
            self._telling = asyncio.create_task(tell())

    async def limit_snapshots(self, size: int) -> None:
        """One that is hung must not hold up another's load."""
        if (
            self.snapshot_budget
            and (size := min(size, self.snapshot_budget)) != self._snapshot_room
        ):
            with contextlib.suppress(InfermuxError, TimeoutError):
                async with asyncio.timeout(_TRIM_SECONDS):
                    await self._aside("limit_snapshots", size)
                self._snapshot_room = size

    async def count_apart(self, variant: Variant, request: Request) -> int:
        return int(await self._aside("count_tokens", _portable(variant), request))

    async def _aside(self, *call: object) -> Any:
        """A call whose answer does not show that the model is making progress."""
        async with contextlib.aclosing(self._replies(*call)) as replies:
            return await anext(replies)

    async def quit(self) -> None:
        """Have it save its state and end."""
        with contextlib.suppress(InfermuxError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._aside("quit")
                await asyncio.shield(self.process.ended)

    async def listens(self) -> bool:
        try:
            _, writer = await sockets.connect(self._socket)
        except OSError:
            return False
        writer.close()
        return True

    async def load(self, *call: object) -> Any:
        """A call before the model is ready, whose failure is reported with the log."""
        watching = asyncio.create_task(self.process.died(max(self._hang_timeout, _LOAD_SECONDS)))
        try:
            return await self._ask(*call)
        except InfermuxError as error:
            if self.process.ended.done():
                raise await self.process.failure("did not load the model") from None
            if type(error) is EngineFailed and self.process.log:
                # A native library often says why only there.
                raise EngineFailed(f"{error.cause} {self.process.tail()}", error.remedy) from None
            raise
        finally:
            watching.cancel()

    async def died(self) -> str:
        process = asyncio.create_task(self.process.died(self._hang_timeout))
        model = asyncio.create_task(anext(self._replies("died")))
        try:
            await asyncio.wait([process, model], return_when=asyncio.FIRST_COMPLETED)
            return str(model.result() if model.done() and not model.exception() else await process)
        finally:
            process.cancel()
            model.cancel()
            model.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        replies = self._replies("generate", request)
        async with self.process.working(), contextlib.aclosing(replies):
            while (event := await anext(replies)) is not None:
                if not isinstance(event, Started):
                    self.process.progressed()
                if event != PULSE:
                    yield event

    async def run_operation(self, name: str, task: Task) -> Any:
        return await self._ask("run_operation", name, task)

    async def stream_operation(self, name: str, task: Task) -> AsyncGenerator[Any, None]:
        replies = self._replies("stream_operation", name, task)
        async with self.process.working(), contextlib.aclosing(replies):
            while (piece := await anext(replies)) is not None:
                self.process.progressed()
                yield piece

    async def sleep(self) -> None:
        await self._ask("sleep")

    async def wake(self) -> None:
        await self._ask("wake")

    async def _ask(self, *call: object) -> Any:
        async with contextlib.aclosing(self._replies(*call)) as replies:
            return await self.process.answer(anext(replies))

    async def _replies(self, *call: object) -> AsyncGenerator[Any, None]:
        try:
            reader, writer = await sockets.connect(self._socket)
            with contextlib.closing(writer):
                await send(writer, call)
                while not isinstance(reply := await receive(reader), InfermuxError):
                    yield reply
        except (OSError, EOFError) as error:
            raise EngineFailed(f"{self.process.label} hung up.", "Retry.") from error
        raise reply
