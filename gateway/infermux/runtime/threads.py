"""Blocking work, kept off the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

from infermux.core.errors import EngineFailed
from infermux.system.allocator import release_memory, trim_eagerly

T = TypeVar("T")


def _spawn(work: Callable[[], T], name: str) -> "Future[T]":
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return result


async def in_background(work: Callable[[], T]) -> T:
    """Run long work on a thread that, unlike asyncio's own, does not hold up the process's exit."""
    return await asyncio.wrap_future(_spawn(work, "infermux-background"))


class Worker(Protocol):
    """A native model that belongs to one thread."""

    def run(self) -> None:
        """Serve until `stop` is called."""

    def stop(self) -> None:
        """Make `run` return soon. Called from another thread."""

    def close(self) -> None:
        """Free the model. Called on its own thread, however `run` ended."""


W = TypeVar("W", bound=Worker)


class EngineThread(Generic[W]):
    def __init__(self, worker: W, ended: "asyncio.Future[str]", helpers: Executor) -> None:
        self.worker = worker
        self.ended = ended
        self._helpers = helpers

    async def call(self, work: Callable[[], T]) -> T:
        """Run short work that uses the worker, such as tokenizing, beside its thread.

        The worker is not freed under it, even if the caller has been cancelled.
        """
        try:
            running = self._helpers.submit(work)
        except RuntimeError:
            raise EngineFailed("The engine has stopped.", "Retry.") from None
        return await asyncio.wrap_future(running)

    async def died(self) -> str:
        return await asyncio.shield(self.ended)


@contextlib.asynccontextmanager
async def engine_thread(load: Callable[[], W]) -> AsyncIterator[EngineThread[W]]:
    """Load, run and free a worker on one new thread. Exits only once its memory is back."""
    loaded: Future[W] = Future()
    loaded.set_running_or_notify_cancel()
    helpers = ThreadPoolExecutor(4, "infermux-helper")

    def load_and_run() -> str:
        # Memory that was freed for this load, such as a counting tokenizer, may still be resident.
        release_memory()
        # A panic in a Rust library is a BaseException.
        try:
            worker = load()
        except BaseException as error:
            loaded.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
            return "it did not load"
        loaded.set_result(worker)
        try:
            try:
                worker.run()
            finally:
                helpers.shutdown()
                worker.close()
        except BaseException as error:
            return f"{type(error).__name__}: {error}"
        return "it was stopped"

    def stop(load_result: "Future[W]") -> None:
        if load_result.exception() is None:
            load_result.result().stop()

    def release_tokenizer_memory() -> None:
        # The tokenizer is freed only once our callers have dropped the model.
        time.sleep(1)
        release_memory()
        trim_eagerly(helpers, False)

    trim_eagerly(helpers, True)
    ended = asyncio.wrap_future(_spawn(load_and_run, "infermux-engine"))
    try:
        thread = EngineThread(await asyncio.wrap_future(loaded), ended, helpers)
        trim_eagerly(helpers, False)
        yield thread
    finally:
        trim_eagerly(helpers, True)
        ended.add_done_callback(lambda _: _spawn(release_tokenizer_memory, "infermux-background"))
        # A native load cannot be interrupted, so a cancelled one is stopped when it is done.
        loaded.add_done_callback(stop)
        await asyncio.shield(ended)
        await in_background(release_memory)
