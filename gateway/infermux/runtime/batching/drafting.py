"""Speculative decoding: drafting a reply's next tokens, which the model verifies in one step.

A draft token is accepted only if the model's own sampling picks it, so drafts never change a reply.
A draft's length is chosen for the most expected tokens a second, and is often 0.
"""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, Protocol

from infermux.core.prefixes import common_prefix
from infermux.runtime.batching.lookup import MAX_DRAFT_TOKENS, FixedRuns, Match, PromptLookup

# Initial acceptance rates by n-gram size: for a match in the context, in an earlier reply, and in
# the markup of a call to one of the request's tools.
_CONTEXT_ACCEPTANCE = {12: 0.9, 6: 0.65, 3: 0.35}
_EARLIER_REPLY_ACCEPTANCE = {12: 0.9, 6: 0.6, 3: 0.2}
_MARKUP_ACCEPTANCE = {12: 0.9, 6: 0.9, 3: 0.7}
_PROPOSER_ACCEPTANCE = 0.75
# A draft model that gives no speedup is tried again after this many steps.
_PROPOSER_RETRY_STEPS = 32
_INITIAL_COST = 0.25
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

    def __init__(self, initial: float = _INITIAL_COST) -> None:
        self._samples = deque([initial] * 8, maxlen=63)

    def record(self, share: float) -> None:
        self._samples.append(share)

    def level(self) -> float:
        """Return a coarse median, so that replies repeat: a batch's size changes its rounding."""
        median = statistics.median(self._samples)
        return min(_COST_LEVELS, key=lambda level: abs(level - median))


class _StepTimer:
    """Times steps of one kind, and records in `verify` how much a draft token adds to them."""

    def __init__(self, verify: DraftCost) -> None:
        self._verify_cost = verify
        self._plain_step_times: deque[float] = deque(maxlen=5)

    def plain_step_seconds(self) -> float:
        """Return the usual time of a step with no draft, or 0 if there has been none."""
        return statistics.median(self._plain_step_times or [0])

    def record(self, drafted: int, seconds: float) -> None:
        if not drafted:
            self._plain_step_times.append(seconds)
        elif plain := self.plain_step_seconds():
            self._verify_cost.record((seconds / plain - 1) / drafted)


class Guess(NamedTuple):
    """Tokens that may come next, and for each the chance that it and all before it are right."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()


def _chances(rate: float, count: int, num_certain: int = 0) -> list[float]:
    return [rate ** max(position - num_certain, 0) for position in range(1, count + 1)]


class BatchDrafter:
    """Shares out the draft tokens of steps that decode one fixed number of jobs."""

    def __init__(self, num_jobs: int) -> None:
        # A token is a smaller share of a step that already has several.
        self._cost = DraftCost(_INITIAL_COST / (1 + _INITIAL_COST * (num_jobs - 1)))
        self._timer = _StepTimer(self._cost)

    def draft_lengths(self, guesses: Sequence[Guess], budget: int) -> list[int]:
        """Take the likeliest tokens first, for as long as each adds to the tokens a second."""
        chances = [(chance, job) for job, guess in enumerate(guesses) for chance in guess.chances]
        cost, lengths = self._cost.level(), [0] * len(guesses)
        expected_tokens, duration = float(len(guesses)), 1.0
        for chance, job in sorted(chances, reverse=True)[:budget]:
            if chance / cost <= expected_tokens / duration:
                break
            lengths[job] += 1
            expected_tokens += chance
            duration += cost
        return lengths

    def record_step(self, drafted: int, seconds: float) -> None:
        self._timer.record(drafted, seconds)


@dataclass
class _AcceptanceRate:
    """A moving average of how often one source's draft tokens are accepted."""

    rate: float
    weight: float = 4

    def record(self, hits: int, misses: int) -> None:
        weight = self.weight + hits + misses
        self.rate, self.weight = (self.rate * self.weight + hits) / weight, min(weight, 32)


def _rates(initial: dict[int, float]) -> dict[int, _AcceptanceRate]:
    return {ngram_size: _AcceptanceRate(rate) for ngram_size, rate in initial.items()}


class Drafter:
    """Drafts for one job. With `replays`, accepted tokens are recomputed after a rejection."""

    def __init__(
        self,
        proposer: Proposer | None,
        verify: DraftCost,
        propose: DraftCost,
        *,
        replays: bool,
        find_in_replies: Callable[[list[int]], Match] = lambda _: Match(),
        forced_tokens: Callable[[], list[int]] = list,
        call_markup: Sequence[Sequence[int]] = (),
    ) -> None:
        self._markup, self._markup_acceptance = FixedRuns(call_markup), _rates(_MARKUP_ACCEPTANCE)
        self._find_in_replies, self._forced_tokens = find_in_replies, forced_tokens
        self._lookup, self._proposer, self._replays = PromptLookup(), proposer, replays
        self._timer, self._propose_cost = _StepTimer(verify), propose
        self._cost = verify.level()
        self._proposer_cost = self._cost + propose.level()
        self._context_acceptance = _rates(_CONTEXT_ACCEPTANCE)
        self._reply_acceptance = _rates(_EARLIER_REPLY_ACCEPTANCE)
        self._proposer_acceptance = _AcceptanceRate(_PROPOSER_ACCEPTANCE)
        # The last guess, verified or not: its start, its tokens, and the rate that it informs.
        self._last_guess: tuple[int, list[int], _AcceptanceRate] | None = None
        self._steps_since_proposal = 0

    def look_up(self, tokens: list[int], limit: int) -> Guess:
        """Guess up to `limit` tokens: any that are forced, then what followed the longest match."""
        self._score_last_guess(tokens)
        match, rates = self._lookup.find(tokens), self._context_acceptance
        if (earlier := self._find_in_replies(tokens)).ngram_size > match.ngram_size:
            match, rates = earlier, self._reply_acceptance
        if (markup := self._markup.find(tokens)).ngram_size > match.ngram_size:
            match, rates = markup, self._markup_acceptance
        found, forced = list(match.continuation), self._forced_tokens()[:MAX_DRAFT_TOKENS]
        if len(found) <= len(forced) or found[: len(forced)] != forced:
            return Guess(forced[:limit], [1.0] * min(len(forced), limit))
        acceptance = rates[match.ngram_size]
        self._last_guess = len(tokens) + len(forced), found[len(forced) :], acceptance
        return Guess(found[:limit], _chances(acceptance.rate, min(len(found), limit), len(forced)))

    def draft(self, sequence: int, tokens: list[int], limit: int) -> list[int]:
        """Return the draft for a step that this job has to itself."""
        guess = self.look_up(tokens, limit)
        if count := self._best_length(guess.chances, self._cost):
            return list(guess.tokens[:count])
        if not self._proposer or limit < 1:
            return []
        self._steps_since_proposal += 1
        chances = _chances(self._proposer_acceptance.rate, min(limit, MAX_DRAFT_TOKENS))
        count = self._best_length(chances, self._proposer_cost)
        if not count and self._steps_since_proposal < _PROPOSER_RETRY_STEPS:
            return []
        began, self._steps_since_proposal = perf_counter(), 0
        if found := self._proposer.propose(sequence, tokens, count or 1):
            self._last_guess = len(tokens), found, self._proposer_acceptance
            if plain := self._timer.plain_step_seconds():
                self._propose_cost.record((perf_counter() - began) / plain / len(found))
        return found

    def record_step(self, drafted: int, seconds: float) -> None:
        """Record the time of a step in which this job ran alone."""
        self._timer.record(drafted, seconds)

    def _score_last_guess(self, tokens: list[int]) -> None:
        """Compare the last guess, even an unused one, with the tokens generated since."""
        if self._last_guess:
            (start, guess, acceptance), self._last_guess = self._last_guess, None
            written = tokens[start : start + len(guess)]
            hits = common_prefix(guess, written)
            acceptance.record(hits, int(hits < len(written)))

    def _best_length(self, chances: Sequence[float], cost: float) -> int:
        """Return the draft length with the most expected tokens a second."""
        best, best_speed, expected = 0, 1.0, 1.0
        for count, all_accepted in enumerate(chances, 1):
            expected += all_accepted
            replay = (expected - all_accepted * (count + 1)) * self._cost if self._replays else 0
            if (speed := expected / (1 + cost * count + replay)) > best_speed:
                best, best_speed = count, speed
        return best
