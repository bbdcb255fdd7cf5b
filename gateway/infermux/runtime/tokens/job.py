"""One reply's worth of work, passed between the event loop and an engine's thread."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from infermux.core.events import FinishReason
from infermux.core.request import Media, Priority, Sampling
from infermux.runtime.tokens.thoughts import ThoughtCloser

_GREEDY_BELOW = 1e-4


class Token(Struct, frozen=True):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    # Set by an engine that gives text and not ids. `id` is then -1.
    text: str | None = None


class Job:
    """The engine reads the fields, calls `emit` for each token, then `finish` or `fail`."""

    def __init__(
        self,
        *,
        tokens: list[int],
        text: str = "",
        media: Sequence[Media] = (),
        max_tokens: int,
        sampling: Sampling,
        logit_bias: dict[int, float] | None = None,
        logprobs: int | None = None,
        schema: dict[str, Any] | None = None,
        branch_points: Callable[[], Sequence[int]] = tuple,
        adapter: str | None = None,
        priority: Priority = "normal",
        ignore_eos: bool = False,
        strict: bool = True,
        cache_salt: str = "",
        thought_closer: ThoughtCloser | None = None,
        call_markup: Callable[[], Sequence[Sequence[int]]] = tuple,
        is_side_request: bool = False,
    ) -> None:
        # Negative tokens are the backend's placeholders for an image or a sound.
        self.tokens = tokens
        # The same prompt, for an engine that cannot take tokens. Each of `media` is a MEDIA_MARK.
        self.text = text
        self.media = media
        # Already clamped to the room left in the context.
        self.max_tokens = max_tokens
        self.sampling = sampling
        # The settings that every backend needs, with their defaults filled in.
        self.temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self.top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self.is_greedy = min(self.temperature, self.top_p) < _GREEDY_BELOW or sampling.min_p == 1
        self.logit_bias = logit_bias or {}
        self.logprobs = logprobs
        self.schema = schema
        # If false, a keyword that the engine cannot enforce is to be left out, and not refused.
        self.strict = strict
        # A blocking callback that returns the lengths of prefixes that other prompts will share.
        self.branch_points = branch_points
        # A blocking callback that returns runs of tokens that a tool call would have, for drafts.
        self.call_markup = call_markup
        self.adapter = adapter
        self.priority = priority
        # If true, the job's KV cache should be evicted before any conversation's.
        self.is_side_request = is_side_request
        # The job may reuse only a KV cache that was made under the same salt.
        self.cache_salt = cache_salt
        # If true, `logit_bias` already keeps every end token from being chosen.
        self.ignore_eos = ignore_eos
        # A `StepSampler` follows the closer, and sets `limits_thinking` to say so.
        self.thought_closer = thought_closer
        self.limits_thinking = thought_closer is None
        # The engine sets this before its first token: prompt tokens that needed no prefill.
        self.cached = 0
        # The engine may set these too. See `GenerationStats`.
        self.restored: Literal["memory", "disk"] | None = None
        self.drafted = self.accepted = self.prefilled_ahead = 0
        # The prompt's length, from an engine that can measure it only by its prefill.
        self.measured: int | None = None
        # The engine may count its forward passes, so that a long prefill is not taken for a hang.
        self.steps = 0
        # The fields of `Sampling` that the engine has no use for. It sets this in `submit`, and a
        # client that sent one is told.
        self.ignored_settings: Sequence[str] = ()
        # Once this is true nobody is listening, and the engine must drop the job.
        self.cancelled = False
        self.results: asyncio.Queue[Token | FinishReason | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def emit(self, token: Token) -> None:
        self._put(token)

    def emit_text(self, text: str, tokens: int = 1) -> None:
        """Emit the text of `tokens` tokens, for an engine that does not give their ids."""
        for _ in range(tokens - 1):
            self._put(Token(-1, text=""))
        self._put(Token(-1, text=text))

    def finish(self, reason: FinishReason) -> None:
        self._put(reason)

    def fail(self, error: Exception) -> None:
        self._put(error)

    def _put(self, item: Token | FinishReason | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.results.put_nowait, item)


T = TypeVar("T")


class JobQueue(Generic[T]):
    """Work on its way to an engine's thread, which takes it from `waiting`."""

    def __init__(self) -> None:
        self.waiting: deque[T] = deque()
        self.closed = False
        self._changed = threading.Event()

    def put(self, item: T) -> None:
        self.waiting.append(item)
        self._changed.set()

    def close(self) -> None:
        self.closed = True
        self._changed.set()

    def wake(self) -> None:
        """Make `wait` check its condition again."""
        self._changed.set()

    def wait(self, or_until: Callable[[], bool] = bool, seconds: float | None = None) -> bool:
        """Block until there is work, for at most about `seconds`. False if the queue is closed."""
        while not (self.waiting or self.closed or or_until()) and self._changed.wait(seconds):
            self._changed.clear()
        return not self.closed
