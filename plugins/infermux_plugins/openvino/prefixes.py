"""A simulation of OpenVINO's prefix cache, which does not report its own hits."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence


class PrefixTracker:
    """An LRU set of whole blocks, each keyed by a hash of its tokens and all earlier ones."""

    def __init__(self, block_size: int, blocks: int) -> None:
        self._size = block_size
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached(self, prompt: Sequence[int]) -> int:
        # The last token is always evaluated again, for its logits.
        hits = itertools.takewhile(lambda key: key in self._blocks, self._keys(prompt[:-1]))
        return len(list(hits)) * self._size

    def add(self, tokens: Sequence[int]) -> None:
        # A partly filled last block takes up a place too.
        for key in (*self._keys(tokens), hash(tuple(tokens))):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def _keys(self, tokens: Sequence[int]) -> Iterator[int]:
        key = 0
        for end in range(self._size, len(tokens) + 1, self._size):
            key = hash((key, *tokens[end - self._size : end]))
            yield key
