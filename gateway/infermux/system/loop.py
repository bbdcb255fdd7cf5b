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
    # The Windows errors for a client that left, or timed out, before it was accepted.
    _CLIENT_GONE_ERRORS = (64, 121, 1236, 10053, 10054)
    # Match Linux's stack size. llguidance overflows 2 MB on schemas that are within our limits.
    threading.stack_size(8 * 2**20)

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            """Accept, skipping clients that left. On any error, asyncio closes the listener."""
            accept_once = super().accept

            async def next_client() -> Any:
                while True:
                    try:
                        return await accept_once(listener)
                    except OSError as error:
                        if error.winerror not in _CLIENT_GONE_ERRORS:
                            raise

            return asyncio.ensure_future(next_client())

    def _log_unless_client_gone(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "winerror", None) not in _CLIENT_GONE_ERRORS:
            loop.default_exception_handler(context)

    def _new_loop() -> asyncio.AbstractEventLoop:
        loop = asyncio.ProactorEventLoop(_Proactor())
        loop.set_exception_handler(_log_unless_client_gone)
        return loop

    def run(main: Coroutine[Any, Any, T]) -> T:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            return runner.run(main)

    def _on_signal(number: int, callback: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))

    _TERMINATE = signal.SIGBREAK

    def on_hang_up(callback: Callable[[], object]) -> None:
        """Windows has no such signal."""

else:

    def run(main: Coroutine[Any, Any, T]) -> T:
        import uvloop

        return uvloop.run(main)

    def _on_signal(number: int, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().add_signal_handler(number, callback)

    _TERMINATE = signal.SIGTERM

    def on_hang_up(callback: Callable[[], object]) -> None:
        _on_signal(signal.SIGHUP, callback)


def on_interrupt(callback: Callable[[], object]) -> None:
    _on_signal(signal.SIGINT, callback)


def on_terminate(callback: Callable[[], object]) -> None:
    _on_signal(_TERMINATE, callback)
