"""A `Model` around a blocking library, for every operation except generating text."""

import contextlib
import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import TypeVar

from infermux.core.model import Model
from infermux.core.operations import (
    Embed,
    Embeddings,
    GenerateImage,
    Images,
    Rerank,
    Scores,
    Speak,
    Speech,
    Transcribe,
    Transcript,
)
from infermux.runtime.threads import EngineThread, engine_thread

T = TypeVar("T")


class TaskBackend:
    """Override the model's operations, and `close`. The methods block, and run one at a time.

    Each operation yields its answer in pieces, which may be empty. Between two pieces the request
    may be cancelled, or another may run. `abandoned` is set once the caller has left.
    """

    def embeddings(self, task: Embed) -> Iterator[Embeddings]:
        raise NotImplementedError

    def scores(self, task: Rerank) -> Iterator[Scores]:
        raise NotImplementedError

    def transcripts(self, task: Transcribe, abandoned: threading.Event) -> Iterator[Transcript]:
        """Also called with a `Translate`."""
        raise NotImplementedError

    def speech(self, task: Speak) -> Iterator[Speech]:
        raise NotImplementedError

    def images(self, task: GenerateImage, abandoned: threading.Event) -> Iterator[Images]:
        raise NotImplementedError

    def use_threads(self, count: int) -> None:
        """Note a thread limit for the next input. Runs on the event loop, so it must not block."""

    def close(self) -> None:
        pass


class _BackendWorker:
    """Loads and frees a backend on an engine thread. That thread's helpers run the operations."""

    def __init__(self, backend: TaskBackend) -> None:
        self.backend = backend
        self.lock = threading.Lock()
        self._stopped = threading.Event()

    def run(self) -> None:
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self.backend.close()


@contextlib.asynccontextmanager
async def open_task_model(load: Callable[[], TaskBackend]) -> AsyncIterator[Model]:
    async with engine_thread(lambda: _BackendWorker(load())) as thread:
        yield _TaskModel(thread)


class _TaskModel(Model):
    def __init__(self, thread: EngineThread[_BackendWorker]) -> None:
        self._thread = thread
        self._backend = thread.worker.backend

    def use_threads(self, count: int) -> None:
        self._backend.use_threads(count)

    async def embed(self, task: Embed) -> Embeddings:
        found = [piece async for piece in self._pieces(lambda _: self._backend.embeddings(task))]
        return Embeddings([vector for piece in found for vector in piece.vectors], *_counts(found))

    async def rerank(self, task: Rerank) -> Scores:
        found = [piece async for piece in self._pieces(lambda _: self._backend.scores(task))]
        return Scores([score for piece in found for score in piece.scores], *_counts(found))

    async def transcribe(self, task: Transcribe) -> Transcript:
        found = [piece async for piece in self.transcribe_stream(task)]
        return Transcript(
            "".join(piece.text for piece in found),
            next((piece.language for piece in found if piece.language), None),
            [segment for piece in found for segment in piece.segments],
            [word for piece in found for word in piece.words],
            left_out=tuple(name for piece in found for name in piece.left_out),
        )

    def transcribe_stream(self, task: Transcribe) -> AsyncGenerator[Transcript, None]:
        return self._pieces(functools.partial(self._backend.transcripts, task))

    translate, translate_stream = transcribe, transcribe_stream

    async def speak(self, task: Speak) -> Speech:
        return Speech(b"".join([piece.data async for piece in self.speak_stream(task)]))

    def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        return self._pieces(lambda _: self._backend.speech(task))

    async def generate_image(self, task: GenerateImage) -> Images:
        pieces = self._pieces(functools.partial(self._backend.images, task))
        return Images([image async for piece in pieces for image in piece.images])

    async def _pieces(
        self, begin: Callable[[threading.Event], Iterator[T]]
    ) -> AsyncGenerator[T, None]:
        abandoned = threading.Event()
        pieces = begin(abandoned)

        def next_piece() -> T | None:
            with self._thread.worker.lock:
                return None if abandoned.is_set() else next(pieces, None)

        try:
            while (piece := await self._thread.call(next_piece)) is not None:
                yield piece
        finally:
            abandoned.set()


def _counts(pieces: list[Embeddings] | list[Scores]) -> tuple[int, int]:
    return sum(piece.tokens for piece in pieces), sum(piece.truncated for piece in pieces)
