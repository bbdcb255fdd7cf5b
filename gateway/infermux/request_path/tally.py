"""Counting the tokens of a request's replies, including those that no engine reports on."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import structs

from infermux.core.events import Event, Finish, ReasoningDelta, Started, TextDelta, ToolCall, Usage
from infermux.core.operations import Embed, Rerank, Task
from infermux.core.prices import Price
from infermux.core.record import Record
from infermux.core.request import ReplyProgress, Request
from infermux.request_path.counting import MEDIA_TOKENS
from infermux.request_path.demands import likely_tokens, max_prompt_tokens

_CHARACTERS_PER_TOKEN = 4


class ReplyTally:
    """Counts what the client is told of."""

    def __init__(self, record: Record) -> None:
        self._record = record
        # By the index of each choice.
        self._reasoning_deltas = Counter[int]()

    def note(self, event: Event) -> None:
        if isinstance(event, Finish):
            # If a server does not count reasoning tokens, each delta is taken to be one.
            estimate = min(self._reasoning_deltas[event.index], event.usage.completion)
            reasoning = event.usage.reasoning or estimate
            self._record.used(structs.replace(event.usage, reasoning=reasoning))
        elif not isinstance(event, Started):
            self._record.produced_piece()
            self._reasoning_deltas[event.index] += isinstance(event, ReasoningDelta)


class AttemptTally:
    """Estimates what one try on one instance used, if its engine never says."""

    def __init__(
        self, request: Request, progress: ReplyProgress, price: Price, record: Record
    ) -> None:
        self._request, self._progress, self._price, self._record = request, progress, price, record
        self._prompt_tokens = self._deltas = self._reasoning_deltas = self._characters = 0
        self._is_reported = self._has_failed = False

    async def counting(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        try:
            async with aclosing(events):
                async for event in events:
                    self._note(event)
                    yield event
        except Exception:
            self._has_failed = True
            raise

    def _note(self, event: Event) -> None:
        if isinstance(event, Started):
            self._prompt_tokens = event.prompt_tokens
        elif isinstance(event, TextDelta | ReasoningDelta | ToolCall):
            self._deltas += 1
            self._reasoning_deltas += isinstance(event, ReasoningDelta)
            self._characters += len(event.arguments if isinstance(event, ToolCall) else event.text)

    def note_delivered(self, finish: Finish) -> None:
        """Some servers end a reply with no counts."""
        self._is_reported = bool(finish.usage.prompt or finish.usage.completion)

    def end(self, *, was_preempted: bool, was_delivered: bool) -> None:
        # An engine that does not use our runtime reports no progress, and is known by its events.
        tokens = max(self._deltas, self._progress.tokens)
        characters = max(self._characters, self._progress.characters)
        # An engine that failed before it wrote anything has used nothing.
        if self._is_reported or (self._has_failed and not tokens):
            return
        usage = Usage(
            prompt=self._prompt_tokens or _estimated_prompt_tokens(self._request),
            # Most engines send a delta for each token, but some servers send several in one.
            completion=max(tokens, characters // _CHARACTERS_PER_TOKEN),
            reasoning=self._reasoning_deltas,
        )
        self._record.billed(self._price.cost_of(usage))
        # A try that the gateway discards costs money, but none of the key's tokens.
        if was_delivered or not (was_preempted or self._has_failed):
            self._record.used_by_estimate(usage)


def _estimated_prompt_tokens(request: Request) -> int:
    if request.prompt is None:
        return likely_tokens(request) + MEDIA_TOKENS * len(request.media())
    is_text = isinstance(request.prompt, str)
    return max_prompt_tokens(request) // 2 if is_text else len(request.prompt)


def count_task(task: Task, tokens: int, record: Record) -> None:
    """Count a task that reached an engine. If that reported no `tokens`, estimate them."""
    record.used(Usage(tokens))
    if not tokens and isinstance(task, Embed | Rerank):
        texts = task.inputs if isinstance(task, Embed) else [task.query + d for d in task.documents]
        sizes = (
            len(t) // _CHARACTERS_PER_TOKEN + 1 if isinstance(t, str) else len(t) for t in texts
        )
        record.used_by_estimate(Usage(sum(sizes)))
    record.billed(record.price.cost_of(record.total_usage))
