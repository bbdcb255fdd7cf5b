"""The one supervisor, for servers and isolated engines alike."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import secrets
import shutil
import socket
import sys
import time
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import TypeVar

import psutil

from infermux.core.errors import DiskError, EngineFailed, InfermuxError, OutOfMemory, quote
from infermux.core.telemetry import NO_TELEMETRY
from infermux.system.environment import for_our_python, inherited
from infermux.system.processes import DETACHED, REAPER
from infermux.system.sockets import private_address, private_folder

T = TypeVar("T")
_LOG_LINES, _LINE_BYTES = 500, 2000
_POLL_SECONDS = 0.05
_BUSY_SHARE, _PATIENCE_IF_BUSY = 0.05, 8
# As llama-server logs a prefill, which shows even from inside a container.
_PROGRESS = re.compile(rb"\bprogress = [\d.]+")
_MARK = "INFERMUX_PROCESS"
_UTF8_LOG = {"PYTHONIOENCODING": "utf-8:backslashreplace"}
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SECRET = re.compile(r"(^|[-_])(key|token|secret|password)$", re.IGNORECASE)
_ERROR = re.compile(r"\w(Error|Exception): |\berror\b.*: ")
_MILD = re.compile(r"\b(DEBUG|INFO|WARN(ING)?)\b")
_NO_MEMORY = re.compile(
    r"out.of.(\w+.)?(memory|resources)|(fail\w+|unable) to alloc|bad_alloc|cannot allocate memory"
    r"|less than (desired|requested) \w* ?memory|no available memory|available KV cache memory \(",
    re.IGNORECASE,
)


class Workspace:
    """A process's private folder, and the socket, port and key by which the gateway reaches it."""

    def __init__(self, folder: Path) -> None:
        # Only its owner can enter it. It is also the process's working folder.
        self.folder = folder
        # Unique, as a container's name must be.
        self.name = f"infermux-{secrets.token_hex(8)}"
        self.socket = private_address(folder)
        self.key = secrets.token_hex(24)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text, "utf-8")
        return self.folder / name


@contextlib.contextmanager
def private_workspace() -> Iterator[Workspace]:
    try:
        folder = private_folder()
    except OSError as error:
        cause = f"No folder could be made for the engine's process ({error})."
        raise DiskError(cause, "Make room, or set TMPDIR.") from None
    try:
        yield Workspace(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Process:
    """A supervised process, with its latest output."""

    def __init__(
        self,
        label: str,
        keeper: asyncio.subprocess.Process,
        workspace: Workspace,
        hidden: Iterable[str],
    ) -> None:
        # Its log's end goes into errors, which any client may see.
        self._hidden = [secret.encode() for secret in (workspace.key, *hidden)]
        self.label = label
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        # How it ended. This is known before its descendants are gone.
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._keeper = keeper
        self._workspace = workspace
        self._reading = asyncio.create_task(self._read_log())
        self._gone = asyncio.create_task(self._wait())
        self._waiting = 0
        self._silent = 0.0
        self._last_progress = b""

    async def until_ready(self, ready: Callable[[], Awaitable[bool]], seconds: float) -> None:
        """Poll `ready`, or raise an error with the end of the log."""

        async def poll() -> None:
            while not await ready():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)

        polling = asyncio.create_task(poll())
        try:
            either: list[asyncio.Future[object]] = [polling, self.ended]  # type: ignore[list-item]
            await asyncio.wait(
                either, timeout=min(seconds, 2**31), return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            polling.cancel()
        if self.ended.done():
            raise await self.failure("did not start")
        if not polling.done() or polling.cancelled():
            raise EngineFailed(
                f"{self.label} was not ready within {seconds:g} s. {self.tail()}",
                "Check its command, or raise `options.start_timeout`.",
            )
        polling.result()

    async def failure(self, what: str) -> EngineFailed:
        """The error for a process that ended while it was loading."""
        await asyncio.shield(self._gone)
        cause = f"{self.label} {what}: {self.ended.result()}. {self.tail()}"
        if any(_NO_MEMORY.search(line) for line in self.log):
            return OutOfMemory(cause, "Lower `context`, raise `memory`, or use smaller weights.")
        return EngineFailed(cause, "Check the variant's options.")

    def tail(self) -> str:
        """The log's last lines, after its first error: the cause is often far from the end."""
        lines = list(self.log)
        first = [line for line in lines[:-8] if _ERROR.search(line) and not _MILD.search(line)][:1]
        shown = " | ".join(line[-300:] for line in (*first, *lines[-8:]))
        return f"Its log ends: {quote(shown, 3000)}." if shown else "It logged nothing."

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Wraps each request. If the process dies under one, that is known before its error is."""
        self._waiting += 1
        try:
            yield
        except InfermuxError as error:
            if error.status >= 500 and (await asyncio.wait([self.ended], timeout=1))[0]:
                cause = f"{self.label} stopped: {self.ended.result()}."
                raise EngineFailed(cause, "Retry, and it will be started again.") from None
            raise
        finally:
            self._waiting -= 1

    async def answer(self, work: Awaitable[T]) -> T:
        """The same, for a request with one answer."""
        async with self.working():
            answer = await work
        self.progressed()
        return answer

    def progressed(self) -> None:
        self._silent = 0.0

    async def died(self, hang_timeout: float) -> str:
        """Wait for the process to end, and end it if it leaves its requests unanswered.

        The silence adds up over requests, because clients give up on one and send it again.
        While it computes, silence counts for less: it may be slow, or it may be spinning.
        """
        before = math.inf
        while not self.ended.done():
            began = time.monotonic()
            await asyncio.wait([self.ended], timeout=min(max(hang_timeout / 4, 0.01), 5))
            if not self._waiting:
                before = math.inf
                continue
            seconds, used = time.monotonic() - began, self._cpu_seconds()
            computing, before = used - before > _BUSY_SHARE * seconds, used
            self._silent += seconds / (_PATIENCE_IF_BUSY if computing else 1)
            if self._silent > hang_timeout and not self.ended.done():
                self.ended.set_result(f"it gave no output for {hang_timeout:g} s")
                self.stop(at_once=True)
        return f"{self.ended.result()}. {self.tail()}"

    def _cpu_seconds(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error, OSError):
            for process in psutil.Process(self._keeper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])
        return total

    def stop(self, *, at_once: bool = False) -> None:
        assert self._keeper.stdin
        if at_once:
            self._keeper.stdin.write(b"now\n")
        self._keeper.stdin.close()

    async def gone(self) -> None:
        """Wait for the whole tree. Cancelling this takes effect only afterwards."""
        try:
            await asyncio.shield(self._gone)
        finally:
            await asyncio.shield(self._gone)

    async def _wait(self) -> None:
        assert self._keeper.stdout
        ending = (await self._keeper.stdout.readline()).decode().strip()
        if not self.ended.done():
            self.ended.set_result(ending or "it was stopped")
        await self._keeper.stdout.read()
        while self._keeper.returncode is None:  # noqa: ASYNC110
            # Its `wait` would also wait for whoever still holds the log's pipe.
            await asyncio.sleep(0.005)
        if self._keeper.returncode:
            await asyncio.to_thread(_kill_marked, self._workspace.name)
        await asyncio.wait([self._reading], timeout=1)
        self._reading.cancel()

    async def _read_log(self) -> None:
        assert self._keeper.stderr
        rest = b""
        while chunk := await self._keeper.stderr.read(2**16):
            *lines, rest = re.split(rb"[\r\n]", rest + chunk)
            rest = rest[:_LINE_BYTES]
            for line in lines[-_LOG_LINES:]:
                self._keep(line)
        self._keep(rest)

    def _keep(self, line: bytes) -> None:
        for secret in self._hidden:
            line = line.replace(secret, b"[key]")
        if (found := _PROGRESS.search(line[:_LINE_BYTES])) and found[0] != self._last_progress:
            self._last_progress = found[0]
            self.progressed()
        if (text := line[:_LINE_BYTES]).strip():
            self.log.append(_ESCAPES.sub("", text.decode(errors="replace")).strip())


@contextlib.asynccontextmanager
async def supervise(
    label: str,
    command: Sequence[str],
    workspace: Workspace,
    *,
    env: Mapping[str, str],
    stop_command: Sequence[str] = (),
    stop_timeout: float = 10,
) -> AsyncIterator[Process]:
    """Run a command with `env` and little else. Exits only once every descendant is gone."""
    orders = {
        "command": list(command),
        "stop_command": list(stop_command),
        "env": inherited() | NO_TELEMETRY | _UTF8_LOG | dict(env) | {_MARK: workspace.name},
        "folder": str(workspace.folder),
        "grace": stop_timeout,
    }
    pipe = asyncio.subprocess.PIPE
    keeper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", REAPER),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        env=for_our_python(),
        **DETACHED,
    )
    assert keeper.stdin
    process = Process(label, keeper, workspace, _secrets(command, env))
    try:
        keeper.stdin.write(json.dumps(orders).encode() + b"\n")
        yield process
    finally:
        process.stop()
        await process.gone()


def _secrets(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The values of the variables and flags that are named like secrets."""
    words = [part for word in command for part in word.split("=", 1)]
    pairs = (*env.items(), *itertools.pairwise(words))
    return [value for name, value in pairs if _SECRET.search(name) and len(value) > 3]


def _kill_marked(name: str) -> None:
    """Do the reaper's work, if it was itself killed."""
    while True:
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == name:
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(_POLL_SECONDS)
