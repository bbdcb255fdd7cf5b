"""Speculative decoding: drafting a reply's next tokens, which the model verifies in one step.

A draft token is accepted only if the model's own sampling picks it, so drafts never change a reply.
A draft's length is chosen for the most expected tokens a second, and is often 0.
"""

import statistics
from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from infermux.core.prefixes import common_prefix

MAX_DRAFT_TOKENS = 23
# The n-gram sizes that prompt lookup matches, each with its initial acceptance rate.
_ACCEPTANCE_BY_NGRAM = {12: 0.9, 6: 0.65, 3: 0.35}
_PROPOSER_ACCEPTANCE = 0.75
# A draft model that gives no speedup is tried again after this many steps.
_PROPOSER_RETRY_STEPS = 32
_MAX_CODE_POINT = 0x10FFFF
_COST_LEVELS = (0.03, 0.08, 0.15, 0.25, 0.4, 0.6, 0.85)


class Proposer(Protocol):
    """A draft model or an MTP head, which serves one job at a time."""

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]: ...

    def use_threads(self, count: int) -> None: ...

    def close(self) -> None: ...


class DraftCost:
    """The time to propose, or to verify, one draft token, as a share of a plain decode step.

    Verifying costs next to nothing on a GPU, and nearly a whole step with experts in RAM.
    """

    def __init__(self) -> None:
        self._samples = deque([0.25] * 8, maxlen=63)

    def record(self, share: float) -> None:
        self._samples.append(share)

    def level(self) -> float:
        """Return a coarse median, so that replies repeat: a batch's size changes its rounding."""
        median = statistics.median(self._samples)
        return min(_COST_LEVELS, key=lambda level: abs(level - median))


class PromptLookup:
    """Drafts by finding the latest earlier occurrence of the last few tokens."""

    def __init__(self) -> None:
        # One character for each token, so that `str.rfind` does the search.
        self._text = ""

    def find(self, tokens: list[int]) -> tuple[int, list[int]]:
        """Return the size of the longest n-gram that matched, and the tokens that followed it."""
        added = tokens[len(self._text) :]
        text = self._text = self._text + "".join(chr(t % _MAX_CODE_POINT) for t in added)
        matched = start = 0
        end = len(text) - 1
        for length in sorted(_ACCEPTANCE_BY_NGRAM):
            # A longer match ends no later than the latest shorter one.
            if length >= len(text) or (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, start = length, (end := at + length)
        found = tokens[start : start + MAX_DRAFT_TOKENS] if matched else []
        return matched, found if min(found, default=0) >= 0 else []


@dataclass
class _AcceptanceRate:
    """A moving average of how often one source's draft tokens are accepted."""

    rate: float
    weight: float = 4

    def record(self, hits: int, misses: int) -> None:
        weight = self.weight + hits + misses
        self.rate, self.weight = (self.rate * self.weight + hits) / weight, min(weight, 32)


class Drafter:
    """Drafts for one job. With `replays`, accepted tokens are recomputed after a rejection."""

    def __init__(
        self, proposer: Proposer | None, verify: DraftCost, propose: DraftCost, *, replays: bool
    ) -> None:
        self._lookup, self._proposer, self._replays = PromptLookup(), proposer, replays
        self._verify_cost, self._propose_cost = verify, propose
        self._cost = verify.level()
        self._proposer_cost = self._cost + propose.level()
        self._ngram_acceptance = {n: _AcceptanceRate(r) for n, r in _ACCEPTANCE_BY_NGRAM.items()}
        self._proposer_acceptance = _AcceptanceRate(_PROPOSER_ACCEPTANCE)
        # The last guess, verified or not: its start, its tokens, and the rate that it informs.
        self._last_guess: tuple[int, list[int], _AcceptanceRate] | None = None
        self._plain_step_times: deque[float] = deque(maxlen=5)
        self._steps_since_proposal = 0

    def draft(self, sequence: int, tokens: list[int], limit: int) -> list[int]:
        self._score_last_guess(tokens)
        matched, found = self._lookup.find(tokens)
        if found:
            self._last_guess = len(tokens), found, (acceptance := self._ngram_acceptance[matched])
            if count := self._best_length(acceptance.rate, self._cost, min(limit, len(found))):
                return found[:count]
        if not self._proposer or limit < 1:
            return []
        self._steps_since_proposal += 1
        count = self._best_length(self._proposer_acceptance.rate, self._proposer_cost, limit)
        if not count and self._steps_since_proposal < _PROPOSER_RETRY_STEPS:
            return []
        began, self._steps_since_proposal = perf_counter(), 0
        if found := self._proposer.propose(sequence, tokens, count or 1):
            self._last_guess = len(tokens), found, self._proposer_acceptance
            if plain := self._plain_step_seconds():
                self._propose_cost.record((perf_counter() - began) / plain / len(found))
        return found

    def record_step(self, drafted: int, seconds: float) -> None:
        """Record the time of a step in which this job ran alone."""
        if not drafted:
            self._plain_step_times.append(seconds)
        elif plain := self._plain_step_seconds():
            self._verify_cost.record((seconds / plain - 1) / drafted)

    def _plain_step_seconds(self) -> float:
        return statistics.median(self._plain_step_times or [0])

    def _score_last_guess(self, tokens: list[int]) -> None:
        """Compare the last guess, even an unused one, with the tokens generated since."""
        if self._last_guess:
            (start, guess, acceptance), self._last_guess = self._last_guess, None
            written = tokens[start : start + len(guess)]
            hits = common_prefix(guess, written)
            acceptance.record(hits, int(hits < len(written)))

    def _best_length(self, rate: float, cost: float, limit: int) -> int:
        """Return the draft length with the most expected tokens a second."""
        best, best_speed, expected = 0, 1.0, 1.0
        for count in range(1, min(limit, MAX_DRAFT_TOKENS) + 1):
            expected += (all_accepted := rate**count)
            replay = (expected - all_accepted * (count + 1)) * self._cost if self._replays else 0
            if (speed := expected / (1 + cost * count + replay)) > best_speed:
                best, best_speed = count, speed
        return best
