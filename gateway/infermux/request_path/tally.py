"""Counting the tokens of a request's replies, including one that is cut short."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from infermux.core.events import Event, Finish, ReasoningDelta, Started, TextDelta, ToolCall, Usage
from infermux.core.record import Record
from infermux.core.request import Request
from infermux.request_path.counting import MEDIA_TOKENS
from infermux.request_path.demands import likely_tokens, max_prompt_tokens

_CHARACTERS_PER_TOKEN = 4


@dataclass(slots=True)
class _Written:
    deltas: int = 0
    reasoning_deltas: int = 0
    characters: int = 0

    @property
    def tokens(self) -> int:
        """Most engines send a delta for each token, but some servers send several in one."""
        return max(self.deltas, self.characters // _CHARACTERS_PER_TOKEN)


class ReplyTally:
    def __init__(self, record: Record) -> None:
        self._record = record
        # What each unfinished choice has written so far, by its index.
        self._unfinished: defaultdict[int, _Written] = defaultdict(_Written)
        self._prompt_tokens = 0

    def note(self, event: Event) -> None:
        if isinstance(event, Started):
            self._prompt_tokens = event.prompt_tokens
        elif isinstance(event, Finish):
            written = self._unfinished.pop(event.index, None) or _Written()
            # If a server does not count reasoning tokens, each delta is taken to be one.
            estimate = min(written.reasoning_deltas, event.usage.completion)
            reasoning = event.usage.reasoning or estimate
            self._record.used(structs.replace(event.usage, reasoning=reasoning))
        else:
            self._record.produced_piece()
            written = self._unfinished[event.index]
            written.deltas += 1
            if isinstance(event, TextDelta):
                written.characters += len(event.text)
            elif isinstance(event, ReasoningDelta):
                written.characters += len(event.text)
                written.reasoning_deltas += 1
            elif isinstance(event, ToolCall):
                written.characters += len(event.arguments)

    def cut_short(self, requests: Sequence[Request]) -> None:
        """Count what an engine has used for replies that it will now never report on."""
        record, unfinished = self._record, self._unfinished.values()
        if record.leased is None:
            return
        prompt = self._prompt_tokens or sum(map(_estimated_prompt_tokens, requests))
        usage = Usage(
            prompt=max(prompt - record.usage.prompt, 0) * (bool(unfinished) or not record.pieces),
            completion=sum(written.tokens for written in unfinished),
            reasoning=sum(written.reasoning_deltas for written in unfinished),
        )
        record.used_unreported(usage)
        record.billed(record.price.cost_of(usage))


def _estimated_prompt_tokens(request: Request) -> int:
    if request.prompt is None:
        return likely_tokens(request) + MEDIA_TOKENS * len(request.media())
    is_text = isinstance(request.prompt, str)
    return max_prompt_tokens(request) // 2 if is_text else len(request.prompt)
