"""The event loop, and the signals that it listens for."""

import asyncio
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    # A client that left, or that timed out, before it was accepted.
    _GONE = (64, 121, 1236, 10053, 10054)
    # As on Linux. In the usual 2 MB, a schema that is within our limits overflows llguidance's.
    threading.stack_size(8 * 2**20)

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            """On any error here, asyncio would close the listening socket for good."""
            once = super().accept

            async def next_client() -> Any:
                while True:
                    try:
                        return await once(listener)
                    except OSError as error:
                        if error.winerror not in _GONE:
                            raise

            return asyncio.ensure_future(next_client())

    def _unless_a_client_left(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "winerror", None) not in _GONE:
            loop.default_exception_handler(context)

    def _new_loop() -> asyncio.AbstractEventLoop:
        loop = asyncio.ProactorEventLoop(_Proactor())
        loop.set_exception_handler(_unless_a_client_left)
        return loop

    def run(main: Coroutine[Any, Any, T]) -> T:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            return runner.run(main)

    def _on(number: int, callback: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))

    _TERMINATE = signal.SIGBREAK

    def on_hang_up(callback: Callable[[], object]) -> None:
        """Windows has no such signal."""

else:

    def run(main: Coroutine[Any, Any, T]) -> T:
        import uvloop

        return uvloop.run(main)

    def _on(number: int, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().add_signal_handler(number, callback)

    _TERMINATE = signal.SIGTERM

    def on_hang_up(callback: Callable[[], object]) -> None:
        _on(signal.SIGHUP, callback)


def on_interrupt(callback: Callable[[], object]) -> None:
    _on(signal.SIGINT, callback)


def on_terminate(callback: Callable[[], object]) -> None:
    _on(_TERMINATE, callback)
