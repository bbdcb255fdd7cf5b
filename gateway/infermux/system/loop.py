"""The event loop, and the signals that it listens for."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(main)


def on_interrupt(callback: Callable[[], object]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, callback)


def on_terminate(callback: Callable[[], object]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, callback)


def on_hang_up(callback: Callable[[], object]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, callback)
