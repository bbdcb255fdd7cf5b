"""Rewinding a recurrent state or a sliding window, from copies saved where prompts branch.

A checkpoint depends only on the tokens before it. So it serves any slot or snapshot that starts
with those tokens, and the layers of full attention there supply the rest of the state.
"""

import functools
from collections.abc import Iterable

from infermux.runtime.batching.decoder import Decoder
from infermux.runtime.snapshots.store import SHORTEST_SNAPSHOT, ModelSnapshots, Snapshot

# A template may write a prompt's last tokens differently once another turn follows them.
_UNSTABLE_TAIL_TOKENS = 16
_MIN_GAP_TOKENS = 16


class Checkpoints:
    def __init__(self, decoder: Decoder, store: ModelSnapshots) -> None:
        self._decoder, self.store = decoder, store

    def along(self, tokens: list[int]) -> dict[int, Snapshot]:
        """Return the checkpoints whose tokens are a prefix of `tokens`, by their length."""
        return {
            length: found
            for found in self.store.all()
            if (length := len(found.tokens)) <= len(tokens)
            and found.tokens[-1] == tokens[length - 1]
            and found.tokens == tokens[:length]
        }

    def plan(self, tokens: list[int], start: int, branches: Iterable[int]) -> list[int]:
        """Return the positions to save checkpoints at, in a prompt prefilled from `start`."""
        wanted = {point for point in branches if point < len(tokens)}
        if max(wanted, default=0) < len(tokens) - _UNSTABLE_TAIL_TOKENS:
            wanted.add(max(len(tokens) - _UNSTABLE_TAIL_TOKENS, start))
        made, planned = list(self.along(tokens)), []
        for point in sorted(point for point in wanted if point >= max(start, SHORTEST_SNAPSHOT)):
            # Right after an image, the last position is not the count of tokens.
            if point - longest_up_to(made, point) >= _MIN_GAP_TOKENS and tokens[point - 1] >= 0:
                made.append(point)
                planned.append(point)
        return planned

    def prune(self, tokens: list[int], branches: Iterable[int]) -> None:
        """Discard the checkpoints along a prompt, except the last before each of `branches`."""
        found = self.along(tokens)
        for length in found.keys() - {longest_up_to(found, point) for point in branches}:
            self.store.discard(found[length])

    def save(self, sequence: int, tokens: list[int]) -> None:
        size = self._decoder.state_size(sequence, checkpoint=True)
        fill = functools.partial(self._decoder.copy_state, sequence, checkpoint=True)
        self.store.save(tokens, len(tokens), size, fill)

    def rewind(self, sequence: int, tokens: list[int]) -> bool:
        """Rewind a sequence to its prefix `tokens`. False if it had to be emptied instead."""
        found = self.along(tokens).get(len(tokens))
        read = self.store.read(found) if found else None
        restored = bool(read and self._decoder.restore(sequence, read[0], checkpoint=True))
        self._decoder.truncate(sequence, len(tokens) * restored)
        return restored


def longest_up_to(lengths: Iterable[int], limit: int) -> int:
    return max((length for length in lengths if length <= limit), default=0)
