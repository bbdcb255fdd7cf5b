"""A context that generates.

Bad arguments abort the process, so each one is checked here: batch sizes, sequence ids and token
ids. Sequences share one unified cache, without which copying part of one aborts too.
"""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from infermux.sdk import (
    InvalidModel,
    Placement,
    Weights,
)
from infermux_plugins.llamacpp.backends import device_list
from infermux_plugins.llamacpp.library import (
    LlamaTokenizer,
    chosen_gpus,
    last_errors,
    load_error,
    load_model,
)
from infermux_plugins.llamacpp.options import Options
from infermux_plugins.llamacpp.projector import Piece, Projector

_NO_ROOM = 1


class Span(NamedTuple):
    """Tokens to add to a sequence, and how many of the last ones' logits are wanted."""

    sequence: int
    position: int
    tokens: Sequence[int]
    logits: int


class Llama:
    """A model and its context. Use it from one thread."""

    def __init__(self, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        self.capacity: int = placement.context
        self.slots = placement.slots
        if self.slots > (most := lib.llama_max_parallel_sequences()):
            raise InvalidModel(f"llama.cpp has at most {most} slots.", "Lower `slots`.")
        gpus = chosen_gpus(placement)
        self._most_threads = self._threads = placement.threads
        self._model = load_model(weights, options, placement, gpus)
        self._context: Any = None
        self._batch: Any = None
        self.projector: Projector | None = None
        try:
            self._start(options, weights, threads := placement.threads)
            if weights.projector:
                gpu = device_list(gpus)[0]
                projector = Projector(weights.projector, self._model, gpu, threads, self.batch_size)
                if not projector.context:
                    raise load_error(weights, 'Correct `projector`, or set modalities = ["text"].')
                self.projector = projector
        except BaseException:
            self._free()
            raise

    def _start(self, options: Options, weights: Weights, threads: int) -> None:
        model = self._model
        vocab = lib.llama_model_get_vocab(model)
        if lib.llama_model_has_encoder(model) or not lib.llama_vocab_type(vocab):
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        params = lib.llama_context_default_params()
        params.n_ctx = max(self.capacity, self.slots)
        params.n_seq_max = self.slots
        params.n_batch = params.n_ubatch = max(options.batch, self.slots)
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{options.kv_type.upper()}")
        params.kv_unified = params.no_perf = True
        params.swa_full = options.swa_full
        if options.flash_attention is not None:
            params.flash_attn_type = int(options.flash_attention)
        # Each takes a tenth of a second or more, and clearing the cache needs no GIL.
        with ThreadPoolExecutor(1) as helper:
            tokenizer = helper.submit(LlamaTokenizer, vocab)
            self._context = lib.llama_init_from_model(model, params)
        if not self._context:
            raise load_error(weights, "Lower `context`, or change `options.kv_type`.")
        self._memory = lib.llama_get_memory(self._context)
        if not self._memory:
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self.batch_size: int = lib.llama_n_batch(self._context)
        self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
        self._window = lib.llama_model_n_swa(model)
        self.recurrent: bool = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(
            model
        )
        self.tokenizer = tokenizer.result()

    def decode(self, spans: Sequence[Span]) -> list[list[NDArray[np.float32]]] | None:
        """Each span's logits, valid until the next call. None if the cache has no room."""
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
        status = lib.llama_decode(self._context, batch)
        if status == _NO_ROOM:
            return None
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {last_errors()}")
        logits = functools.partial(lib.llama_get_logits_ith, self._context)
        return [[np.ctypeslib.as_array(logits(row), (size,)) for row in span] for span in rows]

    def use_threads(self, count: int) -> None:
        if (count := min(count, self._most_threads)) != self._threads:
            self._threads = count
            lib.llama_set_n_threads(self._context, count, count)

    def decode_piece(self, piece: Piece, sequence: int, position: int) -> bool:
        """False if the cache has no room. Part of the piece may then have been added."""
        assert self.projector
        self._check(sequence)
        status = self.projector.decode(self._context, piece, sequence, position)
        if status not in (0, _NO_ROOM):
            raise RuntimeError(f"llama_decode returned {status}: {last_errors()}")
        return status == 0

    def can_resume(self, sequence: int, length: int, keep: int) -> bool:
        """Whether a sequence of `length` tokens can go on from its first `keep`.

        llama.cpp will rewind past a sliding window without complaint, and give wrong logits.
        """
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
        """Make `target` the first `keep` tokens of `source`. The cells are shared, not copied."""
        self._check(source)
        self.truncate(target, 0)
        lib.llama_memory_seq_cp(self._memory, source, target, 0, keep)

    def least_prefix(self, length: int) -> int:
        """The shortest prefix that a saved sequence can go on from. Only its window is saved."""
        if self.recurrent:
            return length
        return length - 1 if 0 < self._window < length else 0

    def state_size(self, sequence: int) -> int:
        self._check(sequence)
        return int(lib.llama_state_seq_get_size(self._context, sequence))

    def copy_state(self, sequence: int, target: memoryview) -> None:
        self._check(sequence)
        size = len(target)
        if lib.llama_state_seq_get_data(self._context, _pointer(target), size, sequence) != size:
            raise RuntimeError(f"sequence {sequence} could not be saved: {last_errors()}")

    def restore(self, sequence: int, state: memoryview) -> bool:
        """False if the cache has no room for it, or it is not of this context's kind."""
        self.truncate(sequence, 0)
        if lib.llama_state_seq_set_data(self._context, _pointer(state), len(state), sequence):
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
        if self._context:
            lib.llama_free(self._context)
        lib.llama_model_free(self._model)
        self._batch = self._context = self._model = None


def _pointer(buffer: memoryview) -> Any:
    return np.frombuffer(buffer, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
