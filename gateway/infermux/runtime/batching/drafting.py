"""Speculative decoding: drafting a reply's next tokens, which the model verifies in one step.

A draft stands only where the model's own sampling picks the same token, so no draft can change what
is written. It is as long as promises the most tokens a second, which is often not at all.
"""

import statistics
from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from infermux.core.prefixes import common_prefix

LONGEST_DRAFT = 23
# The lengths of match to look for, and how often the token after each is first expected to follow.
_MATCHES = {12: 0.9, 6: 0.65, 3: 0.35}
_MODEL_ACCEPTANCE = 0.75
# A draft model that does not pay is tried again after so many tokens.
_PAUSE = 32
_LAST_CHARACTER = 0x10FFFF
_COST_LEVELS = (0.03, 0.08, 0.15, 0.25, 0.4, 0.6, 0.85)


class Proposer(Protocol):
    """A model that drafts. It follows one reply at a time."""

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]: ...

    def use_threads(self, count: int) -> None: ...

    def close(self) -> None: ...


class Cost:
    """The time that one draft token takes, as a share of a plain decode step's.

    Verifying it costs next to nothing on a GPU, and nearly a whole step with experts in RAM.
    """

    def __init__(self) -> None:
        self._seen = deque([0.25] * 8, maxlen=63)

    def note(self, share: float) -> None:
        self._seen.append(share)

    def level(self) -> float:
        """It is coarse, since the size of a batch changes rounding, and replies should repeat."""
        median = statistics.median(self._seen)
        return min(_COST_LEVELS, key=lambda level: abs(level - median))


class PromptLookup:
    """Finds the latest place in the context that ended as the reply does."""

    def __init__(self) -> None:
        # A character for each token, so that the search is Python's own.
        self._text = ""

    def find(self, tokens: list[int]) -> tuple[int, list[int]]:
        """The length of the match, and what followed it."""
        added = tokens[len(self._text) :]
        text = self._text = self._text + "".join(chr(t % _LAST_CHARACTER) for t in added)
        matched = start = 0
        end = len(text) - 1
        for length in sorted(_MATCHES):
            # A longer match ends no later than the latest shorter one.
            if length >= len(text) or (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, start = length, (end := at + length)
        found = tokens[start : start + LONGEST_DRAFT] if matched else []
        return matched, found if min(found, default=0) >= 0 else []


@dataclass
class _Acceptance:
    """How often a kind of draft token has lately been right."""

    rate: float
    weight: float = 4

    def note(self, hits: int, misses: int) -> None:
        weight = self.weight + hits + misses
        self.rate, self.weight = (self.rate * self.weight + hits) / weight, min(weight, 32)


class Drafter:
    """One reply's drafts. With `replays`, a rejection has the whole step evaluated again."""

    def __init__(
        self, model: Proposer | None, verifying: Cost, proposing: Cost, *, replays: bool
    ) -> None:
        self._lookup, self._model, self._replays = PromptLookup(), model, replays
        self._verifying, self._proposing = verifying, proposing
        self._cost = verifying.level()
        self._model_cost = self._cost + proposing.level()
        self._by_match = {length: _Acceptance(rate) for length, rate in _MATCHES.items()}
        self._by_model = _Acceptance(_MODEL_ACCEPTANCE)
        # The last guess, verified or not: its start, its tokens, and the rate that it informs.
        self._guess: tuple[int, list[int], _Acceptance] | None = None
        self._plain_steps: deque[float] = deque(maxlen=5)
        self._paused = 0

    def draft(self, sequence: int, tokens: list[int], room: int) -> list[int]:
        self._judge(tokens)
        matched, found = self._lookup.find(tokens)
        if found:
            self._guess = len(tokens), found, (acceptance := self._by_match[matched])
            if count := self._best_length(acceptance.rate, self._cost, min(room, len(found))):
                return found[:count]
        if not self._model or room < 1:
            return []
        self._paused += 1
        count = self._best_length(self._by_model.rate, self._model_cost, min(room, LONGEST_DRAFT))
        if not count and self._paused < _PAUSE:
            return []
        began, self._paused = perf_counter(), 0
        if found := self._model.propose(sequence, tokens, count or 1):
            self._guess = len(tokens), found, self._by_model
            if plain := self._plain_step():
                self._proposing.note((perf_counter() - began) / plain / len(found))
        return found

    def timed(self, drafted: int, seconds: float) -> None:
        """Note a step that this reply had to itself."""
        if not drafted:
            self._plain_steps.append(seconds)
        elif plain := self._plain_step():
            self._verifying.note((seconds / plain - 1) / drafted)

    def _plain_step(self) -> float:
        return statistics.median(self._plain_steps or [0])

    def _judge(self, tokens: list[int]) -> None:
        """What was written since shows whether a guess was right, even one that was not used."""
        if self._guess:
            (start, guess, acceptance), self._guess = self._guess, None
            written = tokens[start : start + len(guess)]
            hits = common_prefix(guess, written)
            acceptance.note(hits, int(hits < len(written)))

    def _best_length(self, rate: float, cost: float, most: int) -> int:
        best, most_speed, expected = 0, 1.0, 1.0
        for count in range(1, most + 1):
            expected += (whole := rate**count)
            again = (expected - whole * (count + 1)) * self._cost if self._replays else 0
            if (speed := expected / (1 + cost * count + again)) > most_speed:
                best, most_speed = count, speed
        return best
