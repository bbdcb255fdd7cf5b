"""An account of OpenVINO's prefix cache, which does not report its own hits."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence


class PrefixTracker:
    """Follows the cache's rule: whole blocks, known by all that precedes them, oldest out first."""

    def __init__(self, block_size: int, blocks: int) -> None:
        self._size = block_size
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached(self, prompt: Sequence[int]) -> int:
        # The last token is always evaluated again, for its logits.
        count = 0
        for key in self._keys(prompt[:-1]):
            if key not in self._blocks:
                break
            count += self._size
        return count

    def add(self, tokens: Sequence[int]) -> None:
        # The last block is only partly filled, and takes a place all the same.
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
