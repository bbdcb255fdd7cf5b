"""Holding an engine to its side of the contract."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Iterator

import structlog

from infermux.core.engine import Model
from infermux.core.errors import EngineFailed, InfermuxError, quote
from infermux.core.events import Event, Finish, Started
from infermux.core.operations import (
    Answer,
    Embed,
    Embeddings,
    Rerank,
    Scores,
    Task,
    Transcribe,
    Transcript,
    operation_of,
)
from infermux.core.request import Request

CLEANUP_SECONDS = 10

log = structlog.get_logger()


async def checked_events(
    model: Model, request: Request, engine: str
) -> AsyncGenerator[Event, None]:
    """The model's events, from `Started` to `Finish`. Anything else is an `InfermuxError`."""
    started = finished = False
    with _as_ours(engine):
        events = model.generate(request)
        try:
            async for event in events:
                if finished or isinstance(event, Started) == started:
                    raise EngineFailed(
                        f"The {engine} engine sent {type(event).__name__} out of order.",
                        "Report this to its author.",
                    )
                started, finished = True, isinstance(event, Finish)
                yield event
        finally:
            async with asyncio.timeout(CLEANUP_SECONDS):
                await events.aclose()
    if not finished:
        raise EngineFailed(f"The {engine} engine ended its reply early.", "Retry.")


async def checked_answer(model: Model, task: Task, engine: str) -> Answer:
    with _as_ours(engine):
        answer: Answer = await getattr(model, operation_of(task))(task)
        match task, answer:
            case Embed(inputs=inputs), Embeddings(vectors):
                sound = len(vectors) == len(inputs) and len(set(map(len, vectors))) == 1
                sound = sound and all(v and math.isfinite(sum(v)) for v in vectors)
            case Rerank(documents=documents), Scores(scores):
                sound = len(scores) == len(documents) and math.isfinite(sum(scores))
            case _:
                sound = isinstance(task, Transcribe) and isinstance(answer, Transcript)
    if not sound:
        cause = f"The {engine} engine did not give each input an answer in finite numbers."
        raise EngineFailed(cause, "Try other weights, or another engine.")
    return answer


@contextlib.contextmanager
def _as_ours(engine: str) -> Iterator[None]:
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
