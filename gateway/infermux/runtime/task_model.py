"""A `Model` made from a library that embeds, reranks or transcribes with blocking calls."""

import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from infermux.core.engine import Model
from infermux.core.errors import ContextLengthExceeded
from infermux.core.operations import Embed, Embeddings, Rerank, Scores, Transcribe, Transcript
from infermux.runtime.threads import EngineThread, engine_thread

T = TypeVar("T")


class TaskBackend:
    """Override what the model does, and `close`. The methods block, and run one at a time."""

    def embed(self, item: str | tuple[int, ...]) -> tuple[list[float], int]:
        """A vector, and the input's length. Raise `ContextLengthExceeded` rather than cut it."""
        raise NotImplementedError

    def score(self, query: str, document: str) -> tuple[float, int]:
        """A relevance from 0 to 1, and the pair's length."""
        raise NotImplementedError

    def transcribe(self, task: Transcribe, abandoned: threading.Event) -> Transcript:
        raise NotImplementedError

    def use_threads(self, count: int) -> None:
        """A hint for its next input. It runs on the event loop, so it only notes the count."""

    def close(self) -> None:
        pass


class _Keeper:
    """Holds a backend on an engine thread, whose helpers do the work."""

    def __init__(self, backend: TaskBackend) -> None:
        self.backend = backend
        self.turn = threading.Lock()
        self._stopped = threading.Event()

    def run(self) -> None:
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self.backend.close()


@contextlib.asynccontextmanager
async def open_task_model(load: Callable[[], TaskBackend]) -> AsyncIterator[Model]:
    async with engine_thread(lambda: _Keeper(load())) as thread:
        yield _TaskModel(thread)


class _TaskModel(Model):
    """Inputs go one by one, so that a large request can be cancelled and holds up no other."""

    def __init__(self, thread: EngineThread[_Keeper]) -> None:
        self._thread = thread
        self._backend = thread.worker.backend

    def use_threads(self, count: int) -> None:
        self._backend.use_threads(count)

    async def embed(self, task: Embed) -> Embeddings:
        found = await self._each(self._backend.embed, task.inputs, "input")
        return Embeddings([vector for vector, _ in found], sum(count for _, count in found))

    async def rerank(self, task: Rerank) -> Scores:
        score = functools.partial(self._backend.score, task.query)
        found = await self._each(score, task.documents, "documents")
        return Scores([value for value, _ in found], sum(count for _, count in found))

    async def transcribe(self, task: Transcribe) -> Transcript:
        abandoned = threading.Event()
        try:
            return await self._call(self._backend.transcribe, task, abandoned)
        finally:
            abandoned.set()

    async def _each(self, work: Callable[[Any], T], items: tuple[Any, ...], param: str) -> list[T]:
        found = []
        for index, item in enumerate(items):
            try:
                found.append(await self._call(work, item))
            except ContextLengthExceeded as error:
                where = f"{error.remedy} Shorten or split `{param}[{index}]`."
                raise ContextLengthExceeded(error.cause, where, param=param) from None
        return found

    async def _call(self, work: Callable[..., T], *arguments: object) -> T:
        def in_turn() -> T:
            with self._thread.worker.turn:
                return work(*arguments)

        return await self._thread.call(in_turn)
