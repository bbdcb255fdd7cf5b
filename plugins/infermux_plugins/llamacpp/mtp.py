"""Drafting with a multi-token prediction (MTP) head.

From a token and the model's hidden state before it, a head predicts the next token and a hidden
state to go on with. Most have a KV cache of their own. Gemma's reads the model's.
"""

import ctypes
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.sdk import Placement, Span, Weights
from infermux_plugins.llamacpp.api import lib
from infermux_plugins.llamacpp.draft_model import confident_token
from infermux_plugins.llamacpp.drafts import HEAD_BATCH, HEAD_CONTEXT
from infermux_plugins.llamacpp.library import load_model, new_context
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options

State = NDArray[np.float32]
# A head's KV cache keeps only this many tokens of context, so that the rest is free for drafts.
_KEPT_TOKENS = HEAD_CONTEXT // 2


class MtpHead:
    """Drafts from the hidden states of the last steps, if one sequence had those to itself."""

    def __init__(
        self, llama: Llama, weights: Weights, options: Options, placement: Placement | None
    ) -> None:
        """With no `placement`, the head is the model's own."""
        self._llama = llama
        with ExitStack() as cleanup:
            model = llama.model
            if placement:
                model = load_model(weights, options, placement, cleanup, mtp=True)
            self._width: int = lib.llama_model_n_embd_out(model)
            self._shares_cache = self._width != lib.llama_model_n_embd(model)
            params = lib.llama_context_params.from_buffer_copy(llama.params)
            params.ctx_type, params.ctx_other = lib.LLAMA_CONTEXT_TYPE_MTP, llama.context
            if not self._shares_cache:
                params.n_ctx, params.n_seq_max = HEAD_CONTEXT, 1
            params.n_batch = params.n_ubatch = max(HEAD_BATCH, params.n_seq_max)
            params.n_outputs_max = params.n_seq_max
            remedy = "Remove `draft`, or set `options.speculate = false`."
            self._context = new_context(model, params, cleanup, weights, remedy)
            self._batch = lib.llama_batch_ext_init(self._context)
            cleanup.callback(lib.llama_batch_ext_free, self._batch)
            self._cleanup = cleanup.pop_all()
        lib.llama_set_embeddings_nextn(self._context, True, True)
        lib.llama_set_embeddings_nextn(llama.context, True, self._shares_cache)
        # `_states` has one sequence's hidden states for the positions before `_end`. The head's own
        # KV cache is valid before the position `_cached`.
        self._states = deque[State](maxlen=HEAD_BATCH if self._shares_cache else _KEPT_TOKENS)
        self._sequence = self._end = self._cached = 0
        llama.on_decode = self._record_hidden_states

    def _record_hidden_states(self, spans: Sequence[Span]) -> None:
        span = spans[0]
        if len(spans) > 1 or span.sequence != self._sequence or span.position > self._end:
            self._states.clear()
        for _ in range(min(self._end - span.position, len(self._states))):
            self._states.pop()
        self._cached = min(self._cached, span.position + 1) if self._states else 0
        count = len(span.tokens)
        self._sequence, self._end = span.sequence, span.position + count
        first = count - span.logits if self._shares_cache else 0
        if first:
            self._states.clear()
        if len(spans) == 1:
            self._states += (self._state_at(self._llama.context, at) for at in range(first, count))

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]:
        last, known = len(tokens) - 1, self._end - len(self._states)
        if sequence != self._sequence or not known < last <= self._end:
            return []
        start = last
        if not self._shares_cache:
            sequence, start = 0, min(max(self._cached, known + 1), last)
            memory = lib.llama_get_memory(self._context)
            # llama.cpp takes no gap between positions.
            lib.llama_memory_seq_rm(memory, 0, start if start <= self._cached else -1, -1)
            lib.llama_memory_seq_rm(memory, 0, 0, max(last - _KEPT_TOKENS, 0))
        inputs = [(tokens[at], at, self._states[at - 1 - known]) for at in range(start, last + 1)]
        self._cached = 0
        while len(inputs) > HEAD_BATCH:
            if not self._decode(sequence, inputs[:HEAD_BATCH], logits=False):
                return []
            del inputs[:HEAD_BATCH]
        drafts: list[int] = []
        while len(drafts) < most and self._decode(sequence, inputs, logits=True):
            self._cached = last + 1
            pointer = lib.llama_get_logits_ith(self._context, len(inputs) - 1)
            logits = np.ctypeslib.as_array(pointer, (self._llama.tokenizer.vocabulary.size,))
            if (token := confident_token(logits)) is None:
                break
            drafts.append(token)
            position = last if self._shares_cache else last + len(drafts)
            inputs = [(token, position, self._state_at(self._context, len(inputs) - 1))]
        return drafts

    def _decode(self, sequence: int, inputs: list[tuple[int, int, State]], *, logits: bool) -> bool:
        lib.llama_batch_ext_clear(batch := self._batch)
        for token, position, row in inputs:
            at = lib.llama_batch_ext_add_token(batch, sequence, token)
            lib.llama_batch_ext_set_pos(batch, at, ctypes.byref(lib.llama_pos(position)))
            state = lib.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
            lib.llama_batch_ext_set_embd_state(batch, at, state)
        lib.llama_batch_ext_set_output_logits(batch, len(inputs) - 1, logits)
        return not lib.llama_process(self._context, lib.LLAMA_PROCESS_TYPE_DECODE, batch)

    def _state_at(self, context: Any, at: int) -> State:
        pointer = lib.llama_get_embeddings_nextn_ith(context, at)
        return np.ctypeslib.as_array(pointer, (self._width,)).copy()

    def use_threads(self, count: int) -> None:
        lib.llama_set_n_threads(self._context, *[min(count, self._llama.params.n_threads)] * 2)

    def close(self) -> None:
        self._llama.on_decode = None
        self._cleanup.close()
