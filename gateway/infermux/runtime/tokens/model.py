"""A `Model` made from an engine that only turns tokens into more tokens."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec import structs

from infermux.core.errors import ContextLengthExceeded, EngineFailed, InvalidModel
from infermux.core.events import Event, GenerationStats, Started
from infermux.core.model import Model
from infermux.core.operations import Detokenize, Tokenize, Tokenized
from infermux.core.request import Media, Request, Sampling
from infermux.core.thinking import thinking_limit
from infermux.core.variant import Variant
from infermux.prompting.prompt import MEDIA_TOKEN, Prompt, Prompter
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.threads import EngineThread, Worker, engine_thread
from infermux.runtime.tokens.generation import Generation, JobItems
from infermux.runtime.tokens.job import Job, Token
from infermux.runtime.tokens.next_turn import predict_next_prompt
from infermux.runtime.tokens.thoughts import ThoughtCloser
from infermux.weights.metadata import read_metadata

# With this bias, a token is chosen only where a schema allows no other.
_IGNORED_EOS_BIAS = -1e9


class TokenBackend(Worker, Protocol):
    """A worker that serves jobs on its thread."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def submit(self, job: Job) -> None:
        """Queue a job, or raise if it cannot be done. Runs on another thread, and may block."""


class MediaTokens(NamedTuple):
    """The placeholder tokens for an image or a sound in a prompt."""

    # One token for each position. Placeholders are negative, and hashed from the content, so that
    # comparing two prompts tells two images apart.
    tokens: Sequence[int]
    # The KV cache cells taken, which exceed `len(tokens)` if several share a position.
    size: int


@runtime_checkable
class MediaBackend(Protocol):
    """A token backend with vision or audio input."""

    def media_tokens(self, media: Media) -> MediaTokens:
        """Runs on another thread, and may block."""


@runtime_checkable
class ThreadSharer(Protocol):
    """A token backend that can change how many CPU threads it uses."""

    def use_threads(self, count: int) -> None:
        """Note the limit. Runs on the event loop, so it must not block."""


@runtime_checkable
class IdleWorker(Protocol):
    """A token backend that prefills ahead while it is idle. Neither method may block."""

    def expect(self, job: Job, predict: Callable[[], list[int]]) -> None:
        """Note a blocking callback that gives the start of the prompt that will follow a job."""

    def use_idle_time(self, allowed: bool) -> None: ...


@contextlib.asynccontextmanager
async def open_token_model(
    load: Callable[[], TokenBackend], variant: Variant, context: int
) -> AsyncIterator[Model]:
    """Run a backend on its own thread, as a `Model`.

    The model does the chat template, the length check, decoding, tool calls, reasoning, stop
    strings, logprobs and usage.
    """
    if not variant.weights:
        cause = "`open_token_model` reads the chat template and the window from `variant.weights`."
        raise InvalidModel(cause, "Set the engine's `formats`, and the model's `source`.")
    metadata = await asyncio.to_thread(read_metadata, variant.weights)
    async with engine_thread(load) as thread:
        template = variant.chat_template or metadata.chat_template
        prompter = await asyncio.to_thread(
            Prompter, thread.worker.tokenizer, template, variant.parser, variant.tool_syntaxes
        )
        # A pool larger than the model's window holds more conversations, not a longer one.
        window = min(context, metadata.context or context)
        yield _TokenModel(thread, variant, prompter, window, metadata.sampling)


class _TokenModel(Model):
    def __init__(
        self,
        thread: EngineThread[TokenBackend],
        variant: Variant,
        prompter: Prompter,
        context: int,
        defaults: Sampling,
    ) -> None:
        self._thread = thread
        self._variant = variant
        self._backend = thread.worker
        self._sharer = thread.worker if isinstance(thread.worker, ThreadSharer) else None
        self._idle_worker = thread.worker if isinstance(thread.worker, IdleWorker) else None
        self._prompter = prompter
        self._context = context
        self._defaults = defaults
        self._tokens_written = 0
        self._running_jobs: set[Job] = set()

    @property
    def tokens_written(self) -> int:  # type: ignore[override]
        return self._tokens_written + sum(job.steps for job in self._running_jobs)

    async def died(self) -> str:
        return await self._thread.died()

    def use_threads(self, count: int) -> None:
        if self._sharer:
            self._sharer.use_threads(count)

    def use_idle_time(self, allowed: bool) -> None:
        if self._idle_worker:
            self._idle_worker.use_idle_time(allowed)

    async def texts_to_tokens(self, task: Tokenize) -> Tokenized:
        return await self._thread.call(lambda: self._prompter.tokenize(task))

    async def tokens_to_text(self, task: Detokenize) -> str:
        return await self._thread.call(lambda: self._prompter.detokenize(task.tokens))

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        self._variant.check_adapter(request)
        self._prompter.check_tokens(request.logit_bias, "logit_bias")
        prompt, size, branch_points = await self._thread.call(lambda: self._prepare(request))
        room = self._context - size
        if room < 1:
            raise ContextLengthExceeded.of(size, self._context)
        jobs: list[Job] = []
        ends = self._backend.tokenizer.vocabulary.ends if request.extra.get("ignore_eos") else ()
        eos_bias = dict.fromkeys(ends, _IGNORED_EOS_BIAS)

        async def run(lead: str, cap: int, schema: dict[str, Any] | None) -> JobItems:
            whole = prompt
            if lead:
                more = await self._thread.call(lambda: self._prompter.continuation(lead))
                whole = Prompt(prompt.tokens + more.tokens, prompt.text + more.text, prompt.media)
            if (cap := min(cap, room + len(prompt.tokens) - len(whole.tokens))) < 1:
                yield "length"
                return
            is_free = not lead and schema is None
            job = Job(
                tokens=whole.tokens,
                text=whole.text,
                media=whole.media,
                max_tokens=cap,
                sampling=request.sampling.over(self._defaults),
                logit_bias=request.logit_bias | eos_bias,
                logprobs=request.logprobs,
                schema=schema,
                branch_points=branch_points,
                call_markup=functools.partial(self._prompter.call_markup, request),
                adapter=request.adapter,
                priority=request.priority,
                is_side_request=request.is_side_request,
                cache_salt=request.cache_salt,
                ignore_eos=bool(eos_bias),
                strict=any(one and one.strict for one in (request.response_format, *request.tools)),
                thought_closer=self._thought_closer(request, prompt, cap) if is_free else None,
            )
            jobs.append(job)
            with self._tracking(job):
                await self._thread.call(lambda: self._backend.submit(job))
                asked = structs.asdict(request.sampling)
                ignored = tuple(name for name in job.ignored_settings if asked[name])
                yield Started(0, ignored, job.limits_thinking, ends_loops=True, prompt_tokens=size)
                while isinstance(item := await job.results.get(), Token):
                    if item.id in request.stop_tokens:
                        item = "stop"
                        break
                    self._tokens_written += 1
                    if request.progress:
                        request.progress.tokens += 1
                    yield item
            if isinstance(item, Exception):
                raise item
            yield item

        generation = Generation(request, self._prompter, prompt, self._backend.tokenizer, run, room)
        reply: list[Event] = []
        async with contextlib.aclosing(generation.events()) as events:
            async for event in events:
                reply.append(event)
                yield event
        size = (jobs[0].measured if jobs else None) or size
        finish = generation.finish(size, jobs[0].cached if jobs else 0)
        restored = next((job.restored for job in jobs if job.restored), None)
        drafts = sum(job.drafted for job in jobs), sum(job.accepted for job in jobs)
        stats = GenerationStats(restored, *drafts, jobs[0].prefilled_ahead if jobs else 0)
        is_whole_turn = request.prompt is None and finish.reason != "length"
        may_go_on = is_whole_turn and not request.is_side_request
        if self._idle_worker and may_go_on and jobs and not prompt.media:
            predict = functools.partial(predict_next_prompt, self._prompter, request, reply)
            self._idle_worker.expect(jobs[-1], lambda: predict()[: self._context - 1])
        yield structs.replace(finish, shortcuts=stats)

    def _thought_closer(
        self, request: Request, prompt: Prompt, max_tokens: int
    ) -> ThoughtCloser | None:
        limit = thinking_limit(request, max_tokens, self._prompter.template)
        if limit is None or not (parser := self._prompter.parser(request, prompt)):
            return None
        encode = self._prompter.continuation
        return ThoughtCloser(limit, parser, self._backend.tokenizer, lambda s: encode(s).tokens)

    def _prepare(self, request: Request) -> tuple[Prompt, int, Callable[[], list[int]]]:
        """Return the prompt with media placeholders, its size in cells, and `Job.branch_points`."""
        prompt = self._prompter.prepare(request, self._context)
        # The number of tokens that each image or sound added, by its index in the prompt.
        added: dict[int, int] = {}

        @functools.cache
        def branch_points() -> list[int]:
            points = self._prompter.branch_points(request, prompt)
            return [at + sum(more for where, more in added.items() if where < at) for at in points]

        if not prompt.media:
            return prompt, len(prompt.tokens), branch_points
        assert isinstance(self._backend, MediaBackend), "the engine declared media"
        items, tokens, size = iter(prompt.media), list[int](), 0
        for at, token in enumerate(prompt.tokens):
            found = MediaTokens((token,), 1)
            # Past the end of the window, the count need not be exact.
            if token == MEDIA_TOKEN and size <= self._context:
                found = self._backend.media_tokens(next(items))
                added[at] = len(found.tokens) - 1
            tokens += found.tokens
            size += found.size
        return Prompt(tokens, prompt.text, prompt.media), size, branch_points

    @contextlib.contextmanager
    def _tracking(self, job: Job) -> Iterator[None]:
        def fail_job(ended: "asyncio.Future[str]") -> None:
            job.fail(EngineFailed(f"The engine stopped: {ended.result()}.", "Retry."))

        self._running_jobs.add(job)
        self._thread.ended.add_done_callback(fail_job)
        try:
            yield
        finally:
            job.cancelled = True
            self._running_jobs.remove(job)
            self._tokens_written += job.steps
            self._thread.ended.remove_done_callback(fail_job)
