"""Rewinding a recurrent state or a sliding window, from copies made where prompts branch.

A checkpoint follows from the tokens before it alone. So it serves any slot or snapshot that starts
with them, whose layers of full attention supply the rest.
"""

import functools
from collections.abc import Iterable

from infermux.runtime.batching.decoder import Decoder
from infermux.runtime.snapshots.store import SHORTEST_SNAPSHOT, ModelSnapshots, Snapshot

# A template may write a prompt's last tokens differently once another turn follows them.
_UNSETTLED = 16
# A checkpoint this close to the one before it would save next to nothing.
_LEAST_GAP = 16


class Checkpoints:
    def __init__(self, decoder: Decoder, store: ModelSnapshots) -> None:
        self._decoder, self._store = decoder, store

    def along(self, tokens: list[int]) -> dict[int, Snapshot]:
        """Those that a prompt starts with, by their length."""
        return {
            length: found
            for found in self._store.all()
            if (length := len(found.tokens)) <= len(tokens)
            and found.tokens[-1] == tokens[length - 1]
            and found.tokens == tokens[:length]
        }

    def plan(self, tokens: list[int], start: int, branches: Iterable[int]) -> list[int]:
        """Where to make them, in a prompt that is prefilled from `start`."""
        wanted = {point for point in branches if point < len(tokens)}
        if max(wanted, default=0) < len(tokens) - _UNSETTLED:
            wanted.add(max(len(tokens) - _UNSETTLED, start))
        made, planned = list(self.along(tokens)), []
        for point in sorted(point for point in wanted if point >= max(start, SHORTEST_SNAPSHOT)):
            # Right after an image, the last position is not the count of tokens.
            if point - latest(made, point) >= _LEAST_GAP and tokens[point - 1] >= 0:
                made.append(point)
                planned.append(point)
        return planned

    def prune(self, tokens: list[int], branches: Iterable[int]) -> None:
        """Of those along a prompt, keep only the last one before each of `branches`."""
        found = self.along(tokens)
        for length in found.keys() - {latest(found, point) for point in branches}:
            self._store.discard(found[length])

    def save(self, sequence: int, tokens: list[int]) -> None:
        size = self._decoder.state_size(sequence, checkpoint=True)
        fill = functools.partial(self._decoder.copy_state, sequence, checkpoint=True)
        self._store.save(tokens, len(tokens), size, fill)

    def rewind(self, sequence: int, tokens: list[int]) -> bool:
        """Take a sequence back to `tokens`, which it starts with. False if it was emptied."""
        found = self.along(tokens).get(len(tokens))
        read = self._store.read(found) if found else None
        restored = bool(read and self._decoder.restore(sequence, read[0], checkpoint=True))
        self._decoder.truncate(sequence, len(tokens) * restored)
        return restored

    def touch(self, tokens: list[int]) -> None:
        """A snapshot of these is of little use without them, so they must last as long."""
        for found in self.along(tokens).values():
            self._store.touch(found)

    def flush(self) -> None:
        self._store.flush()

    def close(self) -> None:
        self._store.release()


def latest(lengths: Iterable[int], most: int) -> int:
    return max((length for length in lengths if length <= most), default=0)
