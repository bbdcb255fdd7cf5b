"""Checking that an engine's events and answers follow the contract."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator

import structlog

from infermux.core.dialect import OperationSpec
from infermux.core.errors import EngineFailed, InfermuxError, quote
from infermux.core.events import Event, Finish, Started
from infermux.core.model import Model
from infermux.core.operations import Task
from infermux.core.request import Request
from infermux.registry.operations import run_operation, stream_operation

_CLEANUP_TIMEOUT_SECONDS = 10

log = structlog.get_logger()


async def checked_events(
    model: Model, request: Request, engine: str
) -> AsyncGenerator[Event, None]:
    """Yield a model's events, from `Started` to `Finish`. Any fault raises an `InfermuxError`."""
    started = finished = False
    with _wrap_errors(engine):
        events = model.generate(request)
        try:
            async for event in events:
                if (
                    finished
                    or isinstance(event, Started) == started
                    or not isinstance(event, Event)
                ):
                    raise EngineFailed(
                        f"The {engine} engine sent {type(event).__name__} out of order.",
                        "It must yield `Started`, then events such as `TextDelta`, then `Finish`.",
                    )
                started, finished = True, isinstance(event, Finish)
                yield event
        finally:
            async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
                await events.aclose()
    if not finished:
        raise EngineFailed(f"The {engine} engine ended its reply early.", "Retry.")


async def checked_answer(model: Model, operation: OperationSpec, task: Task, engine: str) -> object:
    with _wrap_errors(engine):
        answer = await run_operation(model, operation.name, task)
        sound = isinstance(answer, operation.answer)
        sound = sound and (operation.is_sound is None or operation.is_sound(task, answer))
    if not sound:
        cause = f"The {engine} engine did not give each input an answer in finite numbers."
        raise EngineFailed(cause, "Try other weights, or another engine.")
    return answer


async def checked_pieces(
    model: Model, operation: OperationSpec, task: Task, engine: str
) -> AsyncGenerator[object, None]:
    with _wrap_errors(engine):
        pieces = stream_operation(model, operation.name, task)
        try:
            async for piece in pieces:
                if not isinstance(piece, operation.answer):
                    cause = f"The {engine} engine sent {type(piece).__name__} out of place."
                    raise EngineFailed(cause, "Report this to its author.")
                yield piece
        finally:
            async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
                await pieces.aclose()


@contextlib.contextmanager
def _wrap_errors(engine: str) -> Iterator[None]:
    try:
        yield
    except InfermuxError:
        raise
    except Exception as error:
        log.exception("engine raised", engine=engine)
        raise EngineFailed(
            f"The {engine} engine failed: {type(error).__name__}: {quote(str(error), 500)}.",
            "Retry, and see the gateway's log if it happens again.",
        ) from error
