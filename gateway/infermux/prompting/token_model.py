"""A `Model` made from an engine that only turns tokens into more tokens."""

import asyncio
import codecs
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Protocol

from infermux.core.engine import Model, Variant
from infermux.core.errors import ContextLengthExceeded, EngineFailed
from infermux.core.events import Event, Finish, FinishReason, Logprob, Started, TextDelta, Usage
from infermux.core.request import Request, Sampling
from infermux.hosting.threads import EngineThread, Worker, engine_thread
from infermux.models.metadata import read_metadata
from infermux.prompting.job import Job, Token
from infermux.prompting.prompt import Prompter
from infermux.prompting.stops import StopScanner
from infermux.prompting.tokenizer import Tokenizer


class TokenBackend(Worker, Protocol):
    """A worker that serves jobs on its thread."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def submit(self, job: Job) -> None:
        """Queue a job, or raise if it cannot be done. Runs on another thread, and may block."""


@contextlib.asynccontextmanager
async def open_token_model(
    load: Callable[[], TokenBackend], variant: Variant, context: int
) -> AsyncIterator[Model]:
    """Run a backend on its own thread, as a `Model`.

    The model does the chat template, the length check, decoding, stop strings, logprobs and usage.
    """
    assert variant.weights, "a token-level engine has weights"
    metadata = await asyncio.to_thread(read_metadata, variant.weights)
    async with engine_thread(load) as thread:
        template = variant.chat_template or metadata.chat_template
        prompter = await asyncio.to_thread(Prompter, thread.worker.tokenizer, template)
        # A pool larger than the model's window holds more conversations, not a longer one.
        window = min(context, metadata.context or context)
        yield _TokenModel(thread, prompter, window, metadata.sampling)


class _TokenModel(Model):
    def __init__(
        self,
        thread: EngineThread[TokenBackend],
        prompter: Prompter,
        context: int,
        defaults: Sampling,
    ) -> None:
        self._thread = thread
        self._backend = thread.worker
        self._prompter = prompter
        self._context = context
        self._defaults = defaults

    async def died(self) -> str:
        return await self._thread.died()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        self._prompter.check_tokens(request.logit_bias, "logit_bias")
        tokens, text = await self._thread.call(
            lambda: self._prompter.prepare(request, self._context)
        )
        room = self._context - len(tokens)
        if room < 1:
            raise ContextLengthExceeded.of(len(tokens), self._context)
        job = Job(
            tokens=tokens,
            text=text,
            max_tokens=min(request.max_tokens or room, room),
            sampling=request.sampling.over(self._defaults),
            logit_bias=request.logit_bias,
            logprobs=request.logprobs,
            schema=request.response_format.schema if request.response_format else None,
        )
        reply = _Reply(self._backend.tokenizer, request.stop)
        reason: FinishReason = "stop"

        def orphaned(ended: "asyncio.Future[str]") -> None:
            job.fail(EngineFailed(f"The engine stopped: {ended.result()}.", "Retry."))

        self._thread.ended.add_done_callback(orphaned)
        try:
            await self._thread.call(lambda: self._backend.submit(job))
            yield Started()
            while reply.stops.found is None:
                item = await job.results.get()
                if isinstance(item, Exception):
                    raise item
                if not isinstance(item, Token):
                    reason = item
                    break
                if delta := reply.add(item):
                    yield delta
        finally:
            job.cancelled = True
            self._thread.ended.remove_done_callback(orphaned)
        if delta := reply.finish():
            yield delta
        yield Finish(reason, Usage(len(tokens), reply.count, job.cached), reply.stops.found)


class _Reply:
    """Tokens to text. A token's logprob goes out with the first of its text, or not at all."""

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[tuple[int, Logprob]] = deque()
        self._decoded = self._shown = 0
        self.stops = StopScanner(stops)
        self.count = 0

    def add(self, token: Token) -> TextDelta | None:
        self.count += 1
        if token.id in self._tokenizer.vocabulary.ends:
            return None
        piece = self._tokenizer.piece(token.id)
        if token.logprob is not None:
            top = tuple(Logprob(self._tokenizer.piece(rival), value) for rival, value in token.top)
            self._waiting.append((self._decoded, Logprob(piece, token.logprob, top)))
        text = self._decoder.decode(piece)
        self._decoded += len(text)
        return self._show(self.stops.feed(text))

    def finish(self) -> TextDelta | None:
        return self._show(self.stops.feed(self._decoder.decode(b"", True)) + self.stops.finish())

    def _show(self, text: str) -> TextDelta | None:
        self._shown += len(text)
        logprobs = []
        while self._waiting and self._waiting[0][0] < self._shown:
            logprobs.append(self._waiting.popleft()[1])
        return TextDelta(text, tuple(logprobs)) if text else None
