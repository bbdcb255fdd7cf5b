"""Every call into llama.cpp.

Bad arguments abort the process, so each one is checked here: batch sizes, sequence ids and token
ids. Sequences share one unified cache, without which copying part of one aborts too.
"""

import ctypes
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp as lib
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from infermux.sdk import (
    EngineFailed,
    InfermuxError,
    InvalidModel,
    OutOfMemory,
    Placement,
    Vocabulary,
    Weights,
    invalid_schema,
    json_grammar,
    quote,
)
from infermux_plugins.llamacpp.backends import Gpu, device_list, find_gpu, list_gpus
from infermux_plugins.llamacpp.options import Options

_ERROR_LEVEL = 4
_NO_ROOM = 1
# llama.cpp has one log for the whole process, and it is the only place that a failure is explained.
_errors: deque[tuple[int, str]] = deque(maxlen=64)


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append((threading.get_ident(), text.decode(errors="replace").strip()))


lib.llama_log_set(_log, ctypes.c_void_p(0))
lib.llama_backend_init()


def _last_errors() -> str:
    mine = [entry for entry in list(_errors) if entry[0] == threading.get_ident()]
    for entry in mine:
        _errors.remove(entry)
    return quote("; ".join(text for _, text in mine[-3:]), 600)


class Span(NamedTuple):
    """Tokens to add to a sequence, and whether the last one's logits are wanted."""

    sequence: int
    position: int
    tokens: Sequence[int]
    logits: bool


class LlamaTokenizer:
    def __init__(self, vocab: Any) -> None:
        self._vocab = vocab
        size = lib.llama_vocab_n_tokens(vocab)
        control: set[str] = set()
        added: set[str] = set()
        ends: set[int] = set()
        special = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        for token in range(size):
            attributes = lib.llama_vocab_get_attr(vocab, token)
            if attributes & (special | lib.LLAMA_TOKEN_ATTR_USER_DEFINED):
                text = lib.llama_vocab_get_text(vocab, token).decode(errors="replace")
                (control if attributes & special else added).add(text)
            if lib.llama_vocab_is_eog(vocab, token):
                ends.add(token)
        bos, eos = lib.llama_vocab_bos(vocab), lib.llama_vocab_eos(vocab)
        self.vocabulary = Vocabulary(
            size=size,
            control=frozenset(control),
            added=frozenset(added),
            bos=bos if bos >= 0 else None,
            eos=eos if eos >= 0 else None,
            add_bos=lib.llama_vocab_get_add_bos(vocab),
            ends=frozenset(ends),
        )
        self._pieces: dict[int, bytes] = {}
        self._grammar_tokenizer: LLTokenizer | None = None
        # Replies are still being decoded on the event loop when a failed engine frees its model.
        self._alive = threading.Lock()

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        count = len(data) + 8
        while True:
            tokens = np.empty(count, np.int32)
            pointer = tokens.ctypes.data_as(ctypes.POINTER(lib.llama_token))
            found = lib.llama_tokenize(self._vocab, data, len(data), pointer, count, False, True)
            if found >= 0:
                return list(tokens[:found].tolist())
            count = -found

    def piece(self, token: int) -> bytes:
        if (known := self._pieces.get(token)) is not None:
            return known
        with self._alive:
            if self._vocab is None or not 0 <= token < self.vocabulary.size:
                raise EngineFailed(f"llama.cpp cannot spell token {token}.", "Retry.")
            size = -lib.llama_token_to_piece(self._vocab, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            lib.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
        return self._pieces.setdefault(token, buffer.raw)

    def matcher(self, schema: dict[str, Any]) -> LLMatcher:
        """llama.cpp's own grammars are a hundred times slower, and abort on a bad one."""
        grammar = json_grammar(schema)
        if self._grammar_tokenizer is None:
            ends = sorted(self.vocabulary.ends)
            self._grammar_tokenizer = lltokenizer_from_vocab(self._vocab, eos_token=ends or None)
        matcher = LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise invalid_schema(matcher.get_error())
        return matcher

    def close(self) -> None:
        with self._alive:
            self._vocab = self._grammar_tokenizer = None


class Llama:
    """A model and its context. Use it from one thread."""

    def __init__(self, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        self.capacity: int = placement.context
        self.slots = placement.slots
        if self.slots > (most := lib.llama_max_parallel_sequences()):
            raise InvalidModel(f"llama.cpp has at most {most} slots.", "Lower `slots`.")
        self._model = _load_model(weights, options, placement)
        self._context: Any = None
        self._batch: Any = None
        try:
            self._start(options, weights, options.threads or placement.threads)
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
        self._context = lib.llama_init_from_model(model, params)
        if not self._context:
            raise _load_error(weights, "Lower `context`, or change `options.kv_type`.")
        self._memory = lib.llama_get_memory(self._context)
        if not self._memory:
            raise InvalidModel(f"{weights.path} does not generate text.", "Choose a chat model.")
        self.batch_size: int = lib.llama_n_batch(self._context)
        self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
        self._window = lib.llama_model_n_swa(model)
        self._recurrent = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.tokenizer = LlamaTokenizer(vocab)

    def decode(self, spans: Sequence[Span]) -> list[NDArray[np.float32] | None] | None:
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
            wanted[at - 1] = span.logits
            rows.append(at - 1 if span.logits else None)
        batch.n_tokens = at
        status = lib.llama_decode(self._context, batch)
        if status == _NO_ROOM:
            return None
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {_last_errors()}")
        return [
            None
            if row is None
            else np.ctypeslib.as_array(lib.llama_get_logits_ith(self._context, row), (size,))
            for row in rows
        ]

    def can_resume(self, sequence: int, length: int, keep: int) -> bool:
        """Whether a sequence of `length` tokens can go on from its first `keep`.

        llama.cpp will rewind past a sliding window without complaint, and give wrong logits.
        """
        self._check(sequence)
        if self._recurrent:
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

    def _check(self, sequence: int) -> None:
        if not 0 <= sequence < self.slots:
            raise ValueError(f"there is no sequence {sequence}")

    def close(self) -> None:
        self.tokenizer.close()
        self._free()

    def _free(self) -> None:
        if self._batch is not None:
            lib.llama_batch_free(self._batch)
        if self._context:
            lib.llama_free(self._context)
        lib.llama_model_free(self._model)
        self._batch = self._context = self._model = None


def load_tokenizer(weights: Weights) -> LlamaTokenizer:
    """A model's tokenizer, without its weights."""
    params = lib.llama_model_default_params()
    params.vocab_only = True
    model = _load_files(weights, params, [])
    tokenizer = LlamaTokenizer(lib.llama_model_get_vocab(model))
    weakref.finalize(tokenizer, lib.llama_model_free, model)
    return tokenizer


def _load_model(weights: Weights, options: Options, placement: Placement) -> Any:
    cards = [device for device in placement.devices if device.kind != "cpu"]
    listed = list_gpus() if cards else []
    gpus = [gpu for card in cards if (gpu := find_gpu(card, listed))]
    if len(gpus) < len(cards):
        raise EngineFailed("llama.cpp does not see the chosen GPU.", "Restart the gateway.")
    params = lib.llama_model_default_params()
    layers = -1 if options.gpu_layers is None else options.gpu_layers
    params.n_gpu_layers = layers if gpus else 0
    shares = options.tensor_split[: len(gpus)] or placement.memory
    split = (ctypes.c_float * lib.llama_max_devices())(*shares)
    if len(gpus) > 1:
        params.tensor_split = split
    mapped = weights.immutable if options.mmap is None else options.mmap
    params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if mapped else lib.LLAMA_LOAD_MODE_NONE
    return _load_files(weights, params, gpus)


def _load_files(weights: Weights, params: Any, gpus: Sequence[Gpu]) -> Any:
    # Without a list, llama.cpp takes memory on every GPU that it can see.
    devices = device_list(gpus)
    params.devices = ctypes.addressof(devices)
    paths = (ctypes.c_char_p * len(weights.files))(*map(os.fsencode, weights.files))
    if not (model := lib.llama_model_load_from_splits(paths, len(paths), params)):
        raise _load_error(weights, "Check that the file is a model that this llama.cpp supports.")
    return model


def _load_error(weights: Weights, remedy: str) -> InfermuxError:
    errors = _last_errors()
    cause = f"llama.cpp could not load {weights.path}: {errors}."
    if re.search(r"out of memory|(failed|unable) to allocate|bad_alloc", errors):
        return OutOfMemory(cause, "Lower `context`, or use smaller weights.")
    return InvalidModel(cause, remedy)
