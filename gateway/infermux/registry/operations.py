"""Calling a model's method for an operation. Plugins add operations, so it is found by name."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from infermux.core.model import Model, unsupported_operation
from infermux.core.operations import Task


async def run_operation(model: Model, name: str, task: Task) -> object:
    """Return the whole answer, from the method that has the operation's name."""
    if (method := getattr(model, name, None)) is None:
        raise unsupported_operation(name)
    return await method(task)


async def stream_operation(model: Model, name: str, task: Task) -> AsyncGenerator[object, None]:
    """Yield the pieces from the method `NAME_stream`, or else the whole answer as one piece."""
    if (method := getattr(model, f"{name}_stream", None)) is None:
        yield await run_operation(model, name, task)
        return
    async with aclosing(method(task)) as pieces:
        async for piece in pieces:
            yield piece
