"""Drafting with a multi-token prediction (MTP) head.

From a token and the model's hidden state before it, a head predicts the next token and a hidden
state to go on with. Most have a KV cache of their own. Gemma's reads the model's.
"""

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.sdk import Placement, Span, Weights
from infermux_plugins.llamacpp.api import lib
from infermux_plugins.llamacpp.draft_model import sure_token
from infermux_plugins.llamacpp.drafts import HEAD_BATCH, HEAD_CONTEXT
from infermux_plugins.llamacpp.library import chosen_gpus, load_error, load_model
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options

Row = NDArray[np.float32]
# A head's cache keeps this much when it is full, so that the rest is free for drafts.
_KEPT = HEAD_CONTEXT // 2


class MtpHead:
    """It sees the hidden states of a sequence's last steps, if that had them to itself."""

    def __init__(
        self, llama: Llama, weights: Weights, options: Options, placement: Placement | None
    ) -> None:
        """With no `placement`, the head is the model's own."""
        self._llama, self._file = llama, None
        if placement:
            self._file = load_model(weights, options, placement, chosen_gpus(placement), mtp=True)
        model = self._file or llama.model
        self._width: int = lib.llama_model_n_embd_out(model)
        self._shares_cache = self._width != lib.llama_model_n_embd(model)
        params = lib.llama_context_params.from_buffer_copy(llama.params)
        params.ctx_type, params.ctx_other = lib.LLAMA_CONTEXT_TYPE_MTP, llama.context
        if not self._shares_cache:
            params.n_ctx, params.n_seq_max = HEAD_CONTEXT, 1
        params.n_batch = params.n_ubatch = max(HEAD_BATCH, params.n_seq_max)
        params.n_outputs_max = params.n_seq_max
        self._most_threads: int = params.n_threads
        self._batch: Any = None
        self._context = lib.llama_init_from_model(model, params)
        if not self._context:
            self.close()
            raise load_error(weights, "Remove `draft`, or set `options.speculate = false`.")
        self._batch = lib.llama_batch_ext_init(self._context)
        lib.llama_set_embeddings_nextn(self._context, True, True)
        lib.llama_set_embeddings_nextn(llama.context, True, self._shares_cache)
        # The hidden states of one sequence's positions up to `_end`, and the positions up to
        # `_cached` that the head's cache has the right tokens for.
        self._rows: deque[Row] = deque(maxlen=HEAD_BATCH if self._shares_cache else _KEPT)
        self._sequence = self._end = self._cached = 0
        llama.on_decode = self._note

    def _note(self, spans: Sequence[Span]) -> None:
        span = spans[0]
        if len(spans) > 1 or span.sequence != self._sequence or span.position > self._end:
            self._rows.clear()
        for _ in range(min(self._end - span.position, len(self._rows))):
            self._rows.pop()
        self._cached = min(self._cached, span.position + 1) if self._rows else 0
        count = len(span.tokens)
        self._sequence, self._end = span.sequence, span.position + count
        first = count - span.logits if self._shares_cache else 0
        if first:
            self._rows.clear()
        if len(spans) == 1:
            self._rows += (self._row(self._llama.context, at) for at in range(first, count))

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]:
        last, known = len(tokens) - 1, self._end - len(self._rows)
        if sequence != self._sequence or not known < last <= self._end:
            return []
        start = last
        if not self._shares_cache:
            sequence, start = 0, min(max(self._cached, known + 1), last)
            memory = lib.llama_get_memory(self._context)
            # llama.cpp takes no gap between positions.
            lib.llama_memory_seq_rm(memory, 0, start if start <= self._cached else -1, -1)
            lib.llama_memory_seq_rm(memory, 0, 0, max(last - _KEPT, 0))
        entries = [(tokens[at], at, self._rows[at - 1 - known]) for at in range(start, last + 1)]
        self._cached = 0
        while len(entries) > HEAD_BATCH:
            if not self._decode(sequence, entries[:HEAD_BATCH], logits=False):
                return []
            del entries[:HEAD_BATCH]
        drafts: list[int] = []
        while len(drafts) < most and self._decode(sequence, entries, logits=True):
            self._cached = last + 1
            pointer = lib.llama_get_logits_ith(self._context, len(entries) - 1)
            logits = np.ctypeslib.as_array(pointer, (self._llama.tokenizer.vocabulary.size,))
            if (token := sure_token(logits)) is None:
                break
            drafts.append(token)
            position = last if self._shares_cache else last + len(drafts)
            entries = [(token, position, self._row(self._context, len(entries) - 1))]
        return drafts

    def _decode(self, sequence: int, entries: list[tuple[int, int, Row]], *, logits: bool) -> bool:
        lib.llama_batch_ext_clear(batch := self._batch)
        for token, position, row in entries:
            at = lib.llama_batch_ext_add_token(batch, sequence, token)
            lib.llama_batch_ext_set_pos(batch, at, ctypes.byref(lib.llama_pos(position)))
            state = lib.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
            lib.llama_batch_ext_set_embd_state(batch, at, state)
        lib.llama_batch_ext_set_output_logits(batch, len(entries) - 1, logits)
        return not lib.llama_process(self._context, lib.LLAMA_PROCESS_TYPE_DECODE, batch)

    def _row(self, context: Any, at: int) -> Row:
        pointer = lib.llama_get_embeddings_nextn_ith(context, at)
        return np.ctypeslib.as_array(pointer, (self._width,)).copy()

    def use_threads(self, count: int) -> None:
        lib.llama_set_n_threads(self._context, *[min(count, self._most_threads)] * 2)

    def close(self) -> None:
        self._llama.on_decode = None
        if self._batch:
            lib.llama_batch_ext_free(self._batch)
        if self._context:
            lib.llama_free(self._context)
        if self._file:
            lib.llama_model_free(self._file)
