"""Supervising a child process: a server, or an isolated engine."""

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
_MAX_LOG_LINES = 500
_MAX_LINE_BYTES = 2000
_POLL_SECONDS = 0.05
# A process that uses more than this share of a core is busy, and its hang timeout is multiplied.
_BUSY_CPU_SHARE = 0.05
_BUSY_TIMEOUT_FACTOR = 8
# llama-server logs this during a prefill. The log is visible even from inside a container.
_PROGRESS = re.compile(rb"\bprogress = [\d.]+")
# Set in each supervised process, so that its descendants can be found.
_MARKER_VARIABLE = "INFERMUX_PROCESS"
_UTF8_LOG = {"PYTHONIOENCODING": "utf-8:backslashreplace"}
_ANSI_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SECRET_NAME = re.compile(r"(^|[-_])(key|token|secret|password)$", re.IGNORECASE)
_ERROR = re.compile(r"\w(Error|Exception): |\berror\b.*: ")
_BELOW_ERROR_LEVEL = re.compile(r"\b(DEBUG|INFO|WARN(ING)?)\b")
_NO_MEMORY = re.compile(
    r"out.of.(\w+.)?(memory|resources)|(fail\w+|unable) to alloc|bad_alloc|cannot allocate memory"
    r"|less than (desired|requested) \w* ?memory|no available memory|available KV cache memory \(",
    re.IGNORECASE,
)


class Workspace:
    """A process's private folder, and the socket, port and key by which the gateway reaches it."""

    def __init__(self, folder: Path) -> None:
        # The process's working folder, which only its owner can enter.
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
        reaper: asyncio.subprocess.Process,
        workspace: Workspace,
        secret_values: Iterable[str],
    ) -> None:
        # The end of the log goes into errors, which any client may see.
        self._redacted = [secret.encode() for secret in (workspace.key, *secret_values)]
        self.label = label
        self.log: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        # Resolves to how the process ended, before its descendants are gone.
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._reaper = reaper
        self._workspace = workspace
        self._reading = asyncio.create_task(self._read_log())
        self._gone = asyncio.create_task(self._wait())
        self._open_requests = 0
        self._silent_seconds = 0.0
        self._last_progress = b""

    async def until_ready(self, ready: Callable[[], Awaitable[bool]], seconds: float) -> None:
        """Poll until `ready` is true. On an exit or a timeout, raise with the end of the log."""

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
        """Build the error for a process that ended while it was loading."""
        await asyncio.shield(self._gone)
        cause = f"{self.label} {what}: {self.ended.result()}. {self.tail()}"
        if any(_NO_MEMORY.search(line) for line in self.log):
            return OutOfMemory(cause, "Lower `context`, raise `memory`, or use smaller weights.")
        return EngineFailed(cause, "Check the variant's options.")

    def tail(self) -> str:
        """Quote the log's first error and its last lines. The cause is often far from the end."""
        lines = list(self.log)
        first = [
            line
            for line in lines[:-8]
            if _ERROR.search(line) and not _BELOW_ERROR_LEVEL.search(line)
        ][:1]
        shown = " | ".join(line[-300:] for line in (*first, *lines[-8:]))
        return f"Its log ends: {quote(shown, 3000)}." if shown else "It logged nothing."

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Wrap a request. If it fails because the process died, raise an error that says so."""
        self._open_requests += 1
        try:
            yield
        except InfermuxError as error:
            if error.status >= 500 and (await asyncio.wait([self.ended], timeout=1))[0]:
                cause = f"{self.label} stopped: {self.ended.result()}."
                raise EngineFailed(cause, "Retry, and it will be started again.") from None
            raise
        finally:
            self._open_requests -= 1

    async def answer(self, work: Awaitable[T]) -> T:
        """Await a request that has a single answer, inside `working`."""
        async with self.working():
            answer = await work
        self.progressed()
        return answer

    def progressed(self) -> None:
        self._silent_seconds = 0.0

    async def died(self, hang_timeout: float) -> str:
        """Wait for the process to end, and return how. Stop it if it hangs with requests open.

        Silent time accumulates across requests, because clients time out and retry. It counts for
        less while the process uses the CPU, since the process may be either slow or spinning.
        """
        before = math.inf
        while not self.ended.done():
            began = time.monotonic()
            await asyncio.wait([self.ended], timeout=min(max(hang_timeout / 4, 0.01), 5))
            if not self._open_requests:
                before = math.inf
                continue
            seconds, used = time.monotonic() - began, self._cpu_seconds()
            computing, before = used - before > _BUSY_CPU_SHARE * seconds, used
            self._silent_seconds += seconds / (_BUSY_TIMEOUT_FACTOR if computing else 1)
            if self._silent_seconds > hang_timeout and not self.ended.done():
                self.ended.set_result(f"it gave no output for {hang_timeout:g} s")
                self.stop(at_once=True)
        return f"{self.ended.result()}. {self.tail()}"

    def _cpu_seconds(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error, OSError):
            for process in psutil.Process(self._reaper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])
        return total

    def stop(self, *, at_once: bool = False) -> None:
        assert self._reaper.stdin
        if at_once:
            self._reaper.stdin.write(b"now\n")
        self._reaper.stdin.close()

    async def gone(self) -> None:
        """Wait for the whole process tree to exit. A cancellation takes effect only afterwards."""
        try:
            await asyncio.shield(self._gone)
        finally:
            await asyncio.shield(self._gone)

    async def _wait(self) -> None:
        assert self._reaper.stdout
        ending = (await self._reaper.stdout.readline()).decode().strip()
        if not self.ended.done():
            self.ended.set_result(ending or "it was stopped")
        await self._reaper.stdout.read()
        while self._reaper.returncode is None:  # noqa: ASYNC110
            # `wait()` would also wait for any process that still holds the log's pipe.
            await asyncio.sleep(0.005)
        if self._reaper.returncode:
            await asyncio.to_thread(_kill_marked, self._workspace.name)
        await asyncio.wait([self._reading], timeout=1)
        self._reading.cancel()

    async def _read_log(self) -> None:
        assert self._reaper.stderr
        rest = b""
        while chunk := await self._reaper.stderr.read(2**16):
            *lines, rest = re.split(rb"[\r\n]", rest + chunk)
            rest = rest[:_MAX_LINE_BYTES]
            for line in lines[-_MAX_LOG_LINES:]:
                self._log_line(line)
        self._log_line(rest)

    def _log_line(self, line: bytes) -> None:
        for secret in self._redacted:
            line = line.replace(secret, b"[key]")
        if (found := _PROGRESS.search(line[:_MAX_LINE_BYTES])) and found[0] != self._last_progress:
            self._last_progress = found[0]
            self.progressed()
        if (text := line[:_MAX_LINE_BYTES]).strip():
            self.log.append(_ANSI_ESCAPES.sub("", text.decode(errors="replace")).strip())


@contextlib.asynccontextmanager
async def supervise(
    label: str,
    command: Sequence[str],
    workspace: Workspace,
    *,
    env: Mapping[str, str],
    stop_command: Sequence[str] = (),
    stop_timeout: float = 10,
    inherits: bool = True,
) -> AsyncIterator[Process]:
    """Run a command with `env` and, if it `inherits`, a minimal part of our own environment.

    The context exits once every descendant is gone.
    """
    usual = inherited() | NO_TELEMETRY | _UTF8_LOG if inherits else {}
    orders = {
        "command": list(command),
        "stop_command": list(stop_command),
        "env": usual | dict(env) | {_MARKER_VARIABLE: workspace.name},
        "folder": str(workspace.folder),
        "grace": stop_timeout,
    }
    pipe = asyncio.subprocess.PIPE
    reaper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", REAPER),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        env=for_our_python(),
        **DETACHED,
    )
    assert reaper.stdin
    process = Process(label, reaper, workspace, _secrets(command, env))
    try:
        reaper.stdin.write(json.dumps(orders).encode() + b"\n")
        yield process
    finally:
        process.stop()
        await process.gone()


def _secrets(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return the values of the variables and flags that are named like secrets."""
    words = [part for word in command for part in word.split("=", 1)]
    pairs = (*env.items(), *itertools.pairwise(words))
    return [value for name, value in pairs if _SECRET_NAME.search(name) and len(value) > 3]


def _kill_marked(name: str) -> None:
    """Kill every process that carries this marker. Needed when the reaper itself was killed."""
    while True:
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARKER_VARIABLE) == name:
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(_POLL_SECONDS)
