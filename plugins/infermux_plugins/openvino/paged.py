"""A text model on the CPU, with a paged KV cache that we manage.

GenAI's batching pipeline runs the same graph, but gives no access to its cache. Managing the cache
here lets us save conversations, and use speculative decoding only where it pays.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from infermux.sdk import Decoder, Placement, Span, Tokenizer

# The tokens in a block, which the CPU plugin fixes.
BLOCK_SIZE = 32
CACHE_PREFIXES = ("key_cache.", "value_cache.")
# The input that says which tokens' logits are wanted.
LOGIT_ROWS = "logit_rows"
INPUTS = {
    **dict.fromkeys(("input_ids", "position_ids", LOGIT_ROWS), np.int64),
    **dict.fromkeys(("past_lens", "subsequence_begins", "max_context_len"), np.int32),
    **dict.fromkeys(("block_indices", "block_indices_begins"), np.int32),
}


class PagedDecoder(Decoder):
    def __init__(self, model: Any, tokenizer: Tokenizer, placement: Placement, batch: int) -> None:
        assert placement.context
        self.tokenizer = tokenizer
        self.capacity, self.slots = placement.context, placement.slots
        self.batch_size = max(batch, self.slots)
        count = _blocks(self.capacity) + self.slots
        self._request = model.create_infer_request()
        self._inputs: dict[str, NDArray[Any]] = {}
        # Each layer's keys or values, as a row of bytes for each block.
        self._caches: list[NDArray[np.uint8]] = []
        ports = [port for port in model.inputs if port.any_name.startswith(CACHE_PREFIXES)]
        for port in sorted(ports, key=lambda port: port.any_name):
            shape = [count, *(size.get_length() for size in list(port.partial_shape)[1:])]
            self._request.set_tensor(port, tensor := openvino.Tensor(port.element_type, shape))
            self._caches.append(tensor.data.reshape(count, -1).view(np.uint8))
        self._block_bytes = sum(cache.shape[1] for cache in self._caches)
        # Everything that decides the layout of a saved state.
        self.layout = [(str(port.element_type), str(port.partial_shape)) for port in ports]
        # Each sequence's block table. The lowest free block is allocated first, so that memory is
        # touched only as it is needed.
        self._tables: list[list[int]] = [[] for _ in range(self.slots)]
        self._ref_counts = [0] * count
        self._free = list(range(count))

    def decode(self, spans: Sequence[Span]) -> list[list[NDArray[np.float32]]] | None:
        if sum(self._blocks_needed(span) for span in spans) > len(self._free):
            return None
        for span in spans:
            self._extend(span)
        tables = [self._tables[span.sequence] for span in spans]
        ends = list(itertools.accumulate(len(span.tokens) for span in spans))
        wanted = [range(end - span.logits, end) for span, end in zip(spans, ends, strict=True)]
        rows = [row for some in wanted for row in some]
        values = {
            "input_ids": [token for span in spans for token in span.tokens],
            "position_ids": [s.position + n for s in spans for n in range(len(s.tokens))],
            "past_lens": [span.position for span in spans],
            "subsequence_begins": [0, *ends],
            "max_context_len": max(span.position + len(span.tokens) for span in spans),
            "block_indices": [block for table in tables for block in table],
            "block_indices_begins": [0, *itertools.accumulate(map(len, tables))],
            LOGIT_ROWS: rows or [0],
        }
        for name, value in values.items():
            self._set_input(name, np.array(value, INPUTS[name]))
        output = self._request.infer(share_outputs=True)[0]
        logits = iter(output.reshape(len(output), -1)[:, : self.tokenizer.vocabulary.size])
        return [[next(logits) for _ in some] for some in wanted]

    def _set_input(self, name: str, value: NDArray[Any]) -> None:
        """Write into the last step's tensor if its shape is the same, which is far quicker."""
        if name in self._inputs and self._inputs[name].shape == value.shape:
            self._inputs[name][...] = value
        else:
            self._request.set_tensor(name, tensor := openvino.Tensor(value))
            self._inputs[name] = tensor.data

    def _blocks_needed(self, span: Span) -> int:
        more = _blocks(span.position + len(span.tokens)) - len(self._tables[span.sequence])
        return more + self._needs_copy(span)

    def _needs_copy(self, span: Span) -> bool:
        """Whether the span starts inside a shared block, which must be copied on write."""
        table = self._tables[span.sequence]
        return span.position % BLOCK_SIZE > 0 and self._ref_counts[table[-1]] > 1

    def _extend(self, span: Span) -> None:
        table = self._tables[span.sequence]
        if self._needs_copy(span):
            shared, table[-1] = table[-1], self._allocate()
            self._ref_counts[shared] -= 1
            for cache in self._caches:
                cache[table[-1]] = cache[shared]
        while len(table) < _blocks(span.position + len(span.tokens)):
            table.append(self._allocate())

    def _allocate(self) -> int:
        self._ref_counts[block := heapq.heappop(self._free)] = 1
        return block

    def truncate(self, sequence: int, keep: int) -> None:
        table = self._tables[sequence]
        while len(table) > _blocks(keep):
            self._ref_counts[block := table.pop()] -= 1
            if not self._ref_counts[block]:
                heapq.heappush(self._free, block)

    def share(self, source: int, target: int, keep: int) -> None:
        self.truncate(target, 0)
        self._tables[target] = self._tables[source][: _blocks(keep)]
        for block in self._tables[target]:
            self._ref_counts[block] += 1

    def state_size(self, sequence: int, *, checkpoint: bool = False) -> int:
        return len(self._tables[sequence]) * self._block_bytes

    def copy_state(self, sequence: int, target: memoryview, *, checkpoint: bool = False) -> None:
        for cache, part in zip(self._caches, self._split_by_cache(target), strict=True):
            part[:] = cache[self._tables[sequence]]

    def restore(self, sequence: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        self.truncate(sequence, 0)
        count, left_over = divmod(len(state), self._block_bytes)
        if left_over or count > len(self._free):
            return False
        table = self._tables[sequence] = [self._allocate() for _ in range(count)]
        for cache, part in zip(self._caches, self._split_by_cache(state), strict=True):
            cache[table] = part
        return True

    def _split_by_cache(self, state: memoryview) -> list[NDArray[np.uint8]]:
        """Return each cache's view of a state, which is laid out by block and then by cache."""
        blocks = np.frombuffer(state, np.uint8).reshape(-1, self._block_bytes)
        return np.split(blocks, np.cumsum([cache.shape[1] for cache in self._caches])[:-1], axis=1)

    def close(self) -> None:
        self._caches.clear()
        self._inputs.clear()
        self._request = None


def _blocks(tokens: int) -> int:
    return math.ceil(tokens / BLOCK_SIZE)
