"""A context that generates.

Bad arguments abort the process, so each one is checked here: batch sizes, sequence ids and token
ids. Sequences share one unified cache, without which copying part of one aborts too.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from infermux_plugins.llamacpp.backends import device_list
from infermux_plugins.llamacpp.library import (
    LlamaTokenizer,
    chosen_gpus,
    last_errors,
    load_error,
    load_model,
)
from infermux_plugins.llamacpp.options import Options
from infermux_plugins.llamacpp.projector import Projector

_NO_ROOM = 1
_PART: int = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Llama(Decoder):
    """A model and its context. Use it from one thread."""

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
        gpus = chosen_gpus(placement)
        self._most_threads = self._threads = placement.threads
        self.model = load_model(weights, options, placement, gpus, mtp=mtp)
        self.context: Any = None
        self._batch: Any = None
        self.projector: Projector | None = None
        self.on_decode: Callable[[Sequence[Span]], None] | None = None
        try:
            # A context makes room in its graphs for those that the model has by then.
            self._adapters = {path: _load_adapter(self.model, path) for path in adapters}
            self._start(options, weights, threads := placement.threads)
            if weights.projector:
                gpu = device_list(gpus)[0]
                projector = Projector(weights.projector, self.model, gpu, threads, self.batch_size)
                if not projector.context:
                    raise load_error(weights, 'Correct `projector`, or set modalities = ["text"].')
                self.projector = projector
        except BaseException:
            self._free()
            raise

    def _start(self, options: Options, weights: Weights, threads: int) -> None:
        model = self.model
        vocab = lib.llama_model_get_vocab(model)
        if lib.llama_model_has_encoder(model) or not lib.llama_vocab_type(vocab):
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self._window = lib.llama_model_n_swa(model)
        self.recurrent = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.checkpointed = self.recurrent or self._window > 0
        # One more sequence holds the recurrent state that a draft may be rolled back to.
        spare = int(self.recurrent and options.speculate)
        if self.slots > (most := lib.llama_max_parallel_sequences() - spare):
            raise InvalidModel(f"llama.cpp has at most {most} slots.", "Lower `slots`.")
        params = self.params = lib.llama_context_default_params()
        params.n_seq_max = self.slots + spare
        params.n_ctx = max(self.capacity, params.n_seq_max)
        params.n_batch = params.n_ubatch = max(options.batch, params.n_seq_max)
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{options.kv_type.upper()}")
        params.kv_unified = params.no_perf = True
        params.swa_full = options.swa_full
        if options.flash_attention is not None:
            params.flash_attn_type = int(options.flash_attention)
        # Each takes a tenth of a second or more, and clearing the cache needs no GIL.
        with ThreadPoolExecutor(1) as helper:
            tokenizer = helper.submit(LlamaTokenizer, vocab)
            self.context = lib.llama_init_from_model(model, params)
        if not self.context:
            raise load_error(weights, "Lower `context`, or change `options.kv_type`.")
        self._memory = lib.llama_get_memory(self.context)
        if not self._memory:
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self.batch_size: int = lib.llama_n_batch(self.context)
        self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
        self.tokenizer = tokenizer.result()

    def decode(self, spans: Sequence[Span]) -> list[list[NDArray[np.float32]]] | None:
        size, batch = self.tokenizer.vocabulary.size, self._batch
        if not 0 < sum(len(span.tokens) for span in spans) <= self.batch_size:
            raise ValueError("a batch must have from 1 to n_batch tokens")
        token, pos, seq_count, seq, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        rows, at = [], 0
        for span in spans:
            self._check(span.sequence)
            for position, value in enumerate(span.tokens, span.position):
                if not 0 <= value < size:
                    raise ValueError(f"token {value} is not in the vocabulary")
                token[at], pos[at], seq_count[at], wanted[at] = value, position, 1, False
                seq[at][0] = span.sequence
                at += 1
            rows.append(range(at - min(span.logits, len(span.tokens)), at))
            for row in rows[-1]:
                wanted[row] = True
        batch.n_tokens = at
        status = lib.llama_decode(self.context, batch)
        if status == _NO_ROOM:
            return None
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {last_errors()}")
        if self.on_decode:
            self.on_decode(spans)
        logits = functools.partial(lib.llama_get_logits_ith, self.context)
        return [[np.ctypeslib.as_array(logits(row), (size,)) for row in span] for span in rows]

    def use_threads(self, count: int) -> None:
        if (count := min(count, self._most_threads)) != self._threads:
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
        self._check(sequence)
        status = self.projector.decode(self.context, piece, sequence, position)
        if status not in (0, _NO_ROOM):
            raise RuntimeError(f"llama_decode returned {status}: {last_errors()}")
        return status == 0

    def can_resume(self, sequence: int, length: int, keep: int) -> bool:
        """llama.cpp will rewind past a sliding window without complaint, and give wrong logits."""
        self._check(sequence)
        if self.recurrent:
            return keep == length
        oldest: int = lib.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= oldest <= max(0, keep - self._window + 1 if self._window else 0)

    def truncate(self, sequence: int, keep: int) -> None:
        self._check(sequence)
        if not lib.llama_memory_seq_rm(self._memory, sequence, keep or -1, -1):
            raise RuntimeError(f"sequence {sequence} cannot be rewound to {keep} tokens")

    def share(self, source: int, target: int, keep: int) -> None:
        """The cells are shared, not copied."""
        self._check(source)
        self.truncate(target, 0)
        lib.llama_memory_seq_cp(self._memory, source, target, 0, keep)

    def least_prefix(self, length: int) -> int:
        """Only a sequence's window is saved."""
        if self.recurrent:
            return length
        return length - 1 if 0 < self._window < length else 0

    def back_up(self, sequence: int) -> None:
        """No cell is in this range, so only the recurrent state is shared, until one is written."""
        self._check(sequence)
        lib.llama_memory_seq_cp(self._memory, sequence, self.slots, 0, 0)

    def roll_back(self, sequence: int, keep: int) -> None:
        self._check(sequence)
        lib.llama_memory_seq_cp(self._memory, self.slots, sequence, 0, 0)
        self.truncate(sequence, keep)

    def state_size(self, sequence: int, *, checkpoint: bool = False) -> int:
        self._check(sequence)
        return int(lib.llama_state_seq_get_size_ext(self.context, sequence, _PART * checkpoint))

    def copy_state(self, sequence: int, target: memoryview, *, checkpoint: bool = False) -> None:
        self._check(sequence)
        arguments = _pointer(target), len(target), sequence, _PART * checkpoint
        if lib.llama_state_seq_get_data_ext(self.context, *arguments) != len(target):
            raise RuntimeError(f"sequence {sequence} could not be saved: {last_errors()}")

    def restore(self, sequence: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        self._check(sequence)
        if not checkpoint:
            self.truncate(sequence, 0)
        arguments = _pointer(state), len(state), sequence, _PART * checkpoint
        if lib.llama_state_seq_set_data_ext(self.context, *arguments):
            return True
        last_errors()
        # One of a model's two caches may have taken its half.
        self.truncate(sequence, 0)
        return False

    def _check(self, sequence: int) -> None:
        if not 0 <= sequence < self.slots:
            raise ValueError(f"there is no sequence {sequence}")

    def close(self) -> None:
        self.tokenizer.close()
        self._free()

    def _free(self) -> None:
        if self.projector:
            self.projector.close()
        if self._batch is not None:
            lib.llama_batch_free(self._batch)
        if self.context:
            lib.llama_free(self.context)
        lib.llama_model_free(self.model)
        self._batch = self.context = self.model = None


def _load_adapter(model: Any, path: str) -> tuple[Any, str]:
    """Its handle, which the model frees, and its stamp. Or else no handle, and why."""
    stamp = adapter_stamp(path)
    handle = lib.llama_adapter_lora_init(model, os.fsencode(path))
    return handle, stamp if handle else last_errors()


def _pointer(buffer: memoryview) -> Any:
    return np.frombuffer(buffer, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
