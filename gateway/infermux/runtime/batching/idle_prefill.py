"""Prefilling a conversation's next prompt while a tool runs or the user types.

A template often drops a reply's thoughts, or writes its calls in another way, so that the next
prompt parts from the cached tokens. This work rewrites only the conversation's own slot, and takes
only free cells of the KV cache. If the slot loses much of its last prompt, which a second try would
need, it is saved as a snapshot first.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from infermux.core.prefixes import common_prefix
from infermux.runtime.batching.decoder import Decoder, Span
from infermux.runtime.batching.slots import Slot, SlotPool
from infermux.runtime.tokens.job import Job


@dataclass(eq=False)
class _NextTurn:
    job: Job
    predict: Callable[[], list[int]]
    # The prediction, once it has been made, with its first token tagged as the slot's is.
    tokens: list[int] | None = None


class IdlePrefill:
    def __init__(self, decoder: Decoder, slots: SlotPool) -> None:
        self._decoder, self._slots = decoder, slots
        self._turns: deque[_NextTurn] = deque()
        # False while another model is at work on one of this model's devices.
        self.is_allowed = True

    def expect(self, job: Job, predict: Callable[[], list[int]]) -> None:
        """Note how to predict the prompt that follows a job. Runs on any thread."""
        self._turns.append(_NextTurn(job, predict))

    def has_work(self) -> bool:
        return self.is_allowed and bool(self._turns)

    def forget_stale(self) -> None:
        """Drop the turns whose slots have gone to other jobs."""
        for turn in tuple(self._turns):
            if not self._slots.last_used_by(turn.job):
                self._turns.remove(turn)

    def clear(self) -> None:
        self._turns.clear()

    def step(self, budget: int, adapter: str | None) -> None:
        """Make one prediction, or prefill up to `budget` tokens. No job may be running."""
        turn = self._turns[0]
        slot = self._slots.last_used_by(turn.job)
        if not slot or turn.job.adapter != adapter or self._has_come(turn, slot):
            goes_on = False
        elif turn.tokens is None:
            goes_on = self._rewind_for(turn, slot)
        else:
            goes_on = self._prefill(turn, slot, budget)
        if not goes_on:
            self._turns.popleft()

    def _has_come(self, turn: _NextTurn, slot: Slot) -> bool:
        """Whether the predicted prompt has arrived already, and was given another slot."""
        tokens, others = turn.tokens, (other for other in self._slots if other is not slot)
        return tokens is not None and any(one.tokens[: len(tokens)] == tokens for one in others)

    def _rewind_for(self, turn: _NextTurn, slot: Slot) -> bool:
        """Cut the slot back to what the next prompt shares. Returns whether any is left to do."""
        try:
            predicted = turn.predict()
        except Exception:
            # A plugin's tool syntax may fail. The real prompt will report that to its client.
            return False
        if not slot.tokens or predicted[:1] != turn.job.tokens[:1]:
            return False
        tokens = turn.tokens = [slot.tokens[0], *predicted[1:]]
        shared = common_prefix(slot.tokens, tokens)
        if shared == len(tokens) or self._has_come(turn, slot):
            return False
        # If a few tokens were appended to a state that cannot be rewound, and the prompt then had
        # others, the whole reply would have to be prefilled again.
        if shared == len(slot.tokens) and self._decoder.checkpointed:
            return False
        self._slots.rewind(slot, tokens)
        slot.prefilled_ahead_from = len(slot.tokens)
        return True

    def _prefill(self, turn: _NextTurn, slot: Slot, budget: int) -> bool:
        """Prefill the next chunk. Returns False at the end, or if the KV cache is full."""
        assert turn.tokens
        start = len(slot.tokens)
        chunk = turn.tokens[start : start + budget]
        untagged = chunk if start else [turn.job.tokens[0], *chunk[1:]]
        if self._decoder.decode([Span(slot.sequence, start, untagged, 0)]) is None:
            return False
        slot.tokens += chunk
        return len(slot.tokens) < len(turn.tokens)
