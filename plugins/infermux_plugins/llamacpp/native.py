"""The `Decoder` for llama.cpp.

Bad arguments abort the process, so each one is checked here: batch sizes, sequence ids and token
ids. Sequences share one unified KV cache, without which copying part of a sequence aborts too.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from infermux.sdk import (
    Decoder,
    InvalidModel,
    InvalidRequest,
    Media,
    MediaTokens,
    Piece,
    Placement,
    Span,
    Weights,
    adapter_stamp,
)
from infermux_plugins.llamacpp.api import lib
from infermux_plugins.llamacpp.library import LlamaTokenizer, last_errors, load_model, new_context
from infermux_plugins.llamacpp.options import Options
from infermux_plugins.llamacpp.projector import Projector
from infermux_plugins.llamacpp.tiles import TILE_TOKENS, padding_for

_KV_CACHE_FULL = 1
_PARTIAL: int = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Llama(Decoder):
    """A model and its context, for use from one thread."""

    tokenizer: LlamaTokenizer

    def __init__(
        self,
        weights: Weights,
        options: Options,
        placement: Placement,
        *,
        mtp: bool = False,
        adapters: Sequence[str] = (),
    ) -> None:
        assert placement.context
        self.capacity: int = placement.context
        self.slots = placement.slots
        self._max_threads = self._threads = placement.threads
        self.projector: Projector | None = None
        self.on_decode: Callable[[Sequence[Span]], None] | None = None
        with ExitStack() as cleanup:
            self.model = load_model(weights, options, placement, cleanup, mtp=mtp)
            # Adapters come first: a context sizes its graphs for those that the model has by then.
            self._adapters = {path: _load_adapter(self.model, path) for path in adapters}
            self._init_context(weights, options, cleanup)
            # Padding must be taken out again, which a state that needs checkpoints may not allow.
            self._attends_in_tiles = (
                placement.devices[0].id == "cpu"
                and options.flash_attention is not False
                and options.kv_type in ("f16", "f32")
                and not self.checkpointed
                and self.batch_size >= TILE_TOKENS
            )
            self._trained_context: int = lib.llama_model_n_ctx_train(self.model)
            width = lib.llama_model_n_embd(self.model) * lib.llama_model_n_layer(self.model)
            self._attention_and_weights = width, lib.llama_model_n_params(self.model)
            if weights.projector:
                self.projector = Projector(weights, self.model, placement, self.batch_size)
                cleanup.callback(self.projector.close)
            self._cleanup = cleanup.pop_all()

    def _init_context(self, weights: Weights, options: Options, cleanup: ExitStack) -> None:
        model = self.model
        vocab = lib.llama_model_get_vocab(model)
        if lib.llama_model_has_encoder(model) or not lib.llama_vocab_type(vocab):
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self._window = lib.llama_model_n_swa(model)
        self.recurrent = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.checkpointed = self.recurrent or self._window > 0
        # One more sequence holds the recurrent state that a draft may be rolled back to.
        spare = int(self.recurrent and options.speculate)
        if self.slots > (limit := lib.llama_max_parallel_sequences() - spare):
            raise InvalidModel(f"llama.cpp has at most {limit} slots.", "Lower `slots`.")
        params = self.params = lib.llama_context_default_params()
        params.n_seq_max = self.slots + spare
        params.n_ctx = max(self.capacity, params.n_seq_max)
        params.n_batch = params.n_ubatch = max(options.batch, params.n_seq_max)
        params.n_threads = params.n_threads_batch = self._threads
        params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{options.kv_type.upper()}")
        params.kv_unified = params.no_perf = True
        params.swa_full = options.swa_full
        if options.flash_attention is not None:
            params.flash_attn_type = int(options.flash_attention)
        # The two take 0.1 s or more each. They overlap, since clearing the KV cache needs no GIL.
        with ThreadPoolExecutor(1) as helper:
            tokenizer = helper.submit(LlamaTokenizer, vocab)
            remedy = "Lower `context`, or change `options.kv_type`."
            self.context = new_context(model, params, cleanup, weights, remedy)
        self._memory = lib.llama_get_memory(self.context)
        if not self._memory:
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self.batch_size: int = lib.llama_n_batch(self.context)
        self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
        cleanup.callback(lib.llama_batch_free, self._batch)
        self.tokenizer = tokenizer.result()

    def decode(self, spans: Sequence[Span]) -> list[list[NDArray[np.float32]]] | None:
        padding = self._padding(spans[0]) if self._attends_in_tiles and len(spans) == 1 else 0
        if padding and (results := self._decode(spans, padding)) is not None:
            self.truncate(spans[0].sequence, spans[0].position + len(spans[0].tokens))
            return results
        return self._decode(spans, 0)

    def _padding(self, span: Span) -> int:
        # A model that looks positions up in a table would abort on one past its window.
        if span.position + TILE_TOKENS > self._trained_context:
            return 0
        return padding_for(len(span.tokens), span.position, *self._attention_and_weights)

    def _decode(
        self, spans: Sequence[Span], padding: int
    ) -> list[list[NDArray[np.float32]]] | None:
        """Run a batch. `padding` more tokens follow the last span's, which cannot see them."""
        size, batch = self.tokenizer.vocabulary.size, self._batch
        if not 0 < sum(len(span.tokens) for span in spans) <= self.batch_size:
            raise ValueError("a batch must have from 1 to n_batch tokens")
        token, pos, wanted = batch.token, batch.pos, batch.logits
        seq_count, seq = batch.n_seq_id, batch.seq_id
        rows, at = [], 0
        for span in spans:
            self._check_sequence(span.sequence)
            for position, value in enumerate(span.tokens, span.position):
                if not 0 <= value < size:
                    raise ValueError(f"token {value} is not in the vocabulary")
                token[at], pos[at], seq_count[at], wanted[at] = value, position, 1, False
                seq[at][0] = span.sequence
                at += 1
            rows.append(range(at - min(span.logits, len(span.tokens)), at))
            for row in rows[-1]:
                wanted[row] = True
        for row in range(at, at + padding):
            token[row], pos[row], seq_count[row] = token[row - 1], pos[row - 1] + 1, 1
            seq[row][0], wanted[row] = seq[row - 1][0], False
        batch.n_tokens = at + padding
        if not _had_room(lib.llama_decode(self.context, batch)):
            return None
        if self.on_decode:
            self.on_decode(spans)
        logits = functools.partial(lib.llama_get_logits_ith, self.context)
        return [[np.ctypeslib.as_array(logits(row), (size,)) for row in span] for span in rows]

    def use_threads(self, count: int) -> None:
        if (count := min(count, self._max_threads)) != self._threads:
            self._threads = count
            lib.llama_set_n_threads(self.context, count, count)

    def adapter_stamp(self, adapter: str) -> str:
        handle, stamp = self._adapters[adapter]
        if not handle:
            cause = f"llama.cpp could not load the adapter {adapter}: {stamp}."
            raise InvalidRequest(cause, "Name one that was made for this model.", param="model")
        return stamp

    def use_adapter(self, adapter: str | None) -> None:
        chosen = [self._adapters[adapter][0]] if adapter else []
        handles = (lib.llama_adapter_lora_p_ctypes * 1)(*chosen)
        if lib.llama_set_adapters_lora(self.context, handles, len(chosen), (ctypes.c_float * 1)(1)):
            raise RuntimeError(f"an adapter could not be applied: {last_errors()}")

    def matcher(self, schema: dict[str, Any]) -> LLMatcher:
        return self.tokenizer.matcher(schema)

    def media_tokens(self, media: Media) -> MediaTokens:
        assert self.projector
        return self.projector.tokens(media)

    def pieces(self, media: Media) -> dict[int, Piece]:
        assert self.projector
        return self.projector.pieces(media)

    def decode_piece(self, piece: Piece, sequence: int, position: int) -> bool:
        assert self.projector
        self._check_sequence(sequence)
        return _had_room(self.projector.decode(self.context, piece, sequence, position))

    def can_resume(self, sequence: int, length: int, keep: int) -> bool:
        """llama.cpp will rewind past a sliding window without complaint, and give wrong logits."""
        self._check_sequence(sequence)
        if self.recurrent:
            return keep == length
        oldest: int = lib.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= oldest <= max(0, keep - self._window + 1 if self._window else 0)

    def truncate(self, sequence: int, keep: int) -> None:
        self._check_sequence(sequence)
        if not lib.llama_memory_seq_rm(self._memory, sequence, keep or -1, -1):
            raise RuntimeError(f"sequence {sequence} cannot be rewound to {keep} tokens")

    def share(self, source: int, target: int, keep: int) -> None:
        self._check_sequence(source)
        self.truncate(target, 0)
        lib.llama_memory_seq_cp(self._memory, source, target, 0, keep)

    def least_prefix(self, length: int) -> int:
        """A saved state holds only the sliding window, so next to none of it can be cut."""
        if self.recurrent:
            return length
        return length - 1 if 0 < self._window < length else 0

    def back_up(self, sequence: int) -> None:
        """Share the recurrent state, copy on write. The empty range leaves the KV cells out."""
        self._check_sequence(sequence)
        lib.llama_memory_seq_cp(self._memory, sequence, self.slots, 0, 0)

    def roll_back(self, sequence: int, keep: int) -> None:
        self._check_sequence(sequence)
        lib.llama_memory_seq_cp(self._memory, self.slots, sequence, 0, 0)
        self.truncate(sequence, keep)

    def state_size(self, sequence: int, *, checkpoint: bool = False) -> int:
        self._check_sequence(sequence)
        return int(lib.llama_state_seq_get_size_ext(self.context, sequence, _PARTIAL * checkpoint))

    def copy_state(self, sequence: int, target: memoryview, *, checkpoint: bool = False) -> None:
        self._check_sequence(sequence)
        arguments = _pointer(target), len(target), sequence, _PARTIAL * checkpoint
        if lib.llama_state_seq_get_data_ext(self.context, *arguments) != len(target):
            raise RuntimeError(f"sequence {sequence} could not be saved: {last_errors()}")

    def restore(self, sequence: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        self._check_sequence(sequence)
        if not checkpoint:
            self.truncate(sequence, 0)
        arguments = _pointer(state), len(state), sequence, _PARTIAL * checkpoint
        if lib.llama_state_seq_set_data_ext(self.context, *arguments):
            return True
        last_errors()
        # A model with two caches may have restored one of them.
        self.truncate(sequence, 0)
        return False

    def _check_sequence(self, sequence: int) -> None:
        if not 0 <= sequence < self.slots:
            raise ValueError(f"there is no sequence {sequence}")

    def close(self) -> None:
        self.tokenizer.close()
        self._cleanup.close()


def _had_room(status: int) -> bool:
    if status not in (0, _KV_CACHE_FULL):
        raise RuntimeError(f"llama_decode returned {status}: {last_errors()}")
    return status == 0


def _load_adapter(model: Any, path: str) -> tuple[Any, str]:
    """Return the adapter's handle, which the model frees, and its stamp; or None and the error."""
    stamp = adapter_stamp(path)
    handle = lib.llama_adapter_lora_init(model, os.fsencode(path))
    return handle, stamp if handle else last_errors()


def _pointer(buffer: memoryview) -> Any:
    return np.frombuffer(buffer, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
