"""An engine and a model that forward every call to the real ones, in a child process."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec import structs

from infermux import __version__
from infermux.core.builds import OWN_PYTHON
from infermux.core.device_sharing import DeviceSharing
from infermux.core.devices import Device
from infermux.core.engine import Engine
from infermux.core.errors import EngineFailed, InfermuxError, InvalidModel
from infermux.core.events import Event, Started
from infermux.core.model import Model
from infermux.core.operations import DETOKENIZE, TOKENIZE, Task
from infermux.core.paths import cache_dir
from infermux.core.placement import Placement
from infermux.core.request import ReplyProgress, Request
from infermux.core.variant import Capabilities, Variant
from infermux.isolation.frames import Call, receive, send
from infermux.runtime.process.environment import our_masks
from infermux.runtime.process.supervisor import Process, Workspace, private_workspace, supervise
from infermux.system import sockets
from infermux.system.processes import SIGNALS_ARE_RELIABLE

# The memory of a second interpreter that has imported the sdk.
CHILD_BYTES = 70 * 2**20
_START_SECONDS, _LOAD_SECONDS = 120, 900
# A model may have gigabytes of state to save as it unloads.
_STOP_SECONDS, _TRIM_SECONDS = 30, 5
# The child imports from its own environment first, and from ours if the Python version is the same.
_BOOTSTRAP = """
import sys
socket, version, *ours = sys.argv[1:]
if version == sys.implementation.cache_tag:
    sys.path += [path for path in ours if path not in sys.path]
from infermux.isolation.child import main
main(socket)
"""


def with_child(found: Capabilities) -> Capabilities:
    """Add the memory that the child process itself takes."""
    memory = structs.replace(found.memory, host=found.memory.host + CHILD_BYTES)
    return structs.replace(found, memory=memory)


def _portable(variant: Variant) -> Variant:
    """Drop the classes that the child may be unable to import. It finds its own instead."""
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
    """Wraps `engine`. The child imports `origin`, and `devices` lists what the gateway sees."""

    hosting = "child"

    def __init__(
        self, engine: Engine, origin: str, devices: Callable[[], Iterable[Device]] = tuple
    ) -> None:
        self.name, self.formats = engine.name, engine.formats
        self.options, self.device_kinds = engine.options, engine.device_kinds
        self.last_resort, self.not_on = engine.last_resort, engine.not_on
        self._engine = engine
        self._origin = origin
        self._devices = devices

    @property
    def can_count_tokens(self) -> bool:
        return self._engine.can_count_tokens

    @property
    def is_installable(self) -> bool:
        return self._engine.is_installable

    @property
    def device_sharing(self) -> DeviceSharing | None:
        return self._engine.device_sharing

    def unavailable(self) -> str | None:
        return self._engine.unavailable()

    async def inspect(self, variant: Variant) -> Capabilities:
        # For the gateway's own environment, the inventory has already asked about each device.
        devices = [d for d in self._devices() if variant.python and d.kind in self.device_kinds]
        async with self._child(variant) as child:
            return with_child(await child.load("inspect", _portable(variant), devices))

    async def count_tokens(self, variant: Variant, request: Request) -> int | None:
        if not self.can_count_tokens:
            return None
        async with self._child(variant) as child:
            return await child.count_prompt_tokens(variant, request)

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        async with self._child(variant) as child:
            child.snapshot_budget_bytes = placement.snapshots.memory
            child.forward_operations(variant.capabilities.operations - {"generate"})
            child.leaves_markup = await child.load("open", _portable(variant), placement)
            yield child

    @contextlib.asynccontextmanager
    async def _child(self, variant: Variant) -> AsyncIterator["_ChildModel"]:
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
                child = _ChildModel(workspace, process, variant.hang_timeout)
                await process.until_ready(child.listens, _START_SECONDS)
                await child.load("choose", __version__, self._origin, self.name)
                try:
                    yield child
                finally:
                    if not SIGNALS_ARE_RELIABLE:
                        await child.quit()


class _ChildModel(Model):
    has_own_snapshot_memory = True

    def __init__(self, workspace: Workspace, process: Process, hang_timeout: float) -> None:
        self._socket = workspace.socket
        self.process, self.process_log = process, process.log
        self._hang_timeout = hang_timeout
        self._hints: dict[Call, object] = {"use_threads": 0, "use_idle_time": True}
        self._sending_hints: dict[Call, asyncio.Task[None]] = {}
        # The config's limit on snapshots in memory, and the limit that the child was last sent.
        self.snapshot_budget_bytes = 0
        self._snapshot_limit_bytes = -1

    def forward_operations(self, names: Iterable[str]) -> None:
        """Give this model a method for each operation, since plugins may add any names."""
        for name in (*names, TOKENIZE, DETOKENIZE):
            setattr(self, name, functools.partial(self._call, "run_operation", name))
            setattr(self, f"{name}_stream", functools.partial(self._stream_operation, name))

    def use_threads(self, count: int) -> None:
        self._hint("use_threads", count)

    def use_idle_time(self, allowed: bool) -> None:
        self._hint("use_idle_time", allowed)

    def _hint(self, name: Call, value: object) -> None:
        """Have the child told a hint's latest value, without waiting for it."""

        async def send_latest() -> None:
            sent = None
            with contextlib.suppress(InfermuxError):
                while sent != self._hints[name]:
                    await self._call_untimed(name, sent := self._hints[name])

        changed, self._hints[name] = value != self._hints[name], value
        if changed and (name not in self._sending_hints or self._sending_hints[name].done()):
            self._sending_hints[name] = asyncio.create_task(send_latest())

    async def limit_snapshots(self, size_bytes: int) -> None:
        limit = min(size_bytes, self.snapshot_budget_bytes)
        if self.snapshot_budget_bytes and limit != self._snapshot_limit_bytes:
            # A child that hangs must not hold up another model's load.
            with contextlib.suppress(InfermuxError, TimeoutError):
                async with asyncio.timeout(_TRIM_SECONDS):
                    await self._call_untimed("limit_snapshots", limit)
                self._snapshot_limit_bytes = limit

    async def count_prompt_tokens(self, variant: Variant, request: Request) -> int | None:
        count: int | None = await self._call_untimed("count_tokens", _portable(variant), request)
        return count

    async def voices(self) -> object | None:
        listed: object = await self._call_untimed("voices")
        return listed

    async def _call_untimed(self, name: Call, *arguments: object) -> Any:
        """Make a call that the check for hangs ignores, since it shows no progress in the model."""
        async with contextlib.aclosing(self._replies(name, *arguments)) as replies:
            return await anext(replies)

    async def quit(self) -> None:
        """Have the child save its snapshots and exit."""
        with contextlib.suppress(InfermuxError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._call_untimed("quit")
                await asyncio.shield(self.process.ended)

    async def listens(self) -> bool:
        try:
            _, writer = await sockets.connect(self._socket)
        except OSError:
            return False
        writer.close()
        return True

    async def load(self, name: Call, *arguments: object) -> Any:
        """Make a call before the model is ready. A failure is reported with the child's log."""
        watching = asyncio.create_task(self.process.died(max(self._hang_timeout, _LOAD_SECONDS)))
        try:
            return await self._call(name, *arguments)
        except InfermuxError as error:
            if self.process.ended.done():
                raise await self.process.failure("did not load the model") from None
            if type(error) is EngineFailed and self.process.log:
                # A native library often gives its reason only in the log.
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
                if not isinstance(event, ReplyProgress):
                    yield event
                elif request.progress:
                    request.progress.tokens = event.tokens

    async def _stream_operation(self, name: str, task: Task) -> AsyncGenerator[Any, None]:
        replies = self._replies("stream_operation", name, task)
        async with self.process.working(), contextlib.aclosing(replies):
            while (piece := await anext(replies)) is not None:
                self.process.progressed()
                yield piece

    async def sleep(self) -> None:
        await self._call("sleep")

    async def wake(self) -> None:
        await self._call("wake")

    async def _call(self, name: Call, *arguments: object) -> Any:
        async with contextlib.aclosing(self._replies(name, *arguments)) as replies:
            return await self.process.answer(anext(replies))

    async def _replies(self, name: Call, *arguments: object) -> AsyncGenerator[Any, None]:
        try:
            reader, writer = await sockets.connect(self._socket)
            with contextlib.closing(writer):
                await send(writer, (name, *arguments))
                while not isinstance(reply := await receive(reader), InfermuxError):
                    yield reply
        except (OSError, EOFError) as error:
            raise EngineFailed(f"{self.process.label} hung up.", "Retry.") from error
        raise reply
