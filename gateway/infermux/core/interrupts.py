"""Ending a wait from another task, with an error that says why."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

Interrupt = Callable[[Exception], None]


@contextlib.asynccontextmanager
async def interruptible() -> AsyncIterator[Interrupt]:
    """Yield a function that makes the block raise an error. Do not call it after the block ends."""
    errors: list[Exception] = []

    def interrupt(error: Exception) -> None:
        if not errors:
            errors.append(error)
            scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            yield interrupt
    except TimeoutError:
        if scope.expired():
            raise errors.pop() from None
        raise
