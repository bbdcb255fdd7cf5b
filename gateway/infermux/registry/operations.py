"""Calling a model's method for an operation. Plugins add operations, so it is found by name."""

import inspect
from collections.abc import AsyncGenerator
from contextlib import aclosing

from infermux.core.errors import InvalidModel
from infermux.core.model import Model, missing_method
from infermux.core.operations import Task


async def run_operation(model: Model, name: str, task: Task) -> object:
    """Return the whole answer, from the method that has the operation's name."""
    if (method := getattr(model, name, None)) is None:
        raise missing_method(model, name)
    if not inspect.isawaitable(answer := method(task)):
        raise InvalidModel(f"{type(model).__name__}.{name} is not async.", "Make it `async def`.")
    return await answer


async def stream_operation(model: Model, name: str, task: Task) -> AsyncGenerator[object, None]:
    """Yield the pieces from the method `NAME_stream`, or else the whole answer as one piece."""
    if (method := getattr(model, f"{name}_stream", None)) is None:
        yield await run_operation(model, name, task)
        return
    async with aclosing(method(task)) as pieces:
        async for piece in pieces:
            yield piece
