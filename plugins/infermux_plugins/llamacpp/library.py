"""Loading a model and its tokenizer, and reading llama.cpp's errors."""

import ctypes
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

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
from infermux_plugins.llama_builds.rpc import OUTPUT_TENSORS
from infermux_plugins.llamacpp.api import lib, mtmd
from infermux_plugins.llamacpp.backends import (
    Gpu,
    add_rpc_devices,
    cpu_overrides,
    device_list,
    find_gpu,
    list_gpus,
)
from infermux_plugins.llamacpp.memory import EXPERTS
from infermux_plugins.llamacpp.options import Options

_ERROR_LEVEL = 4
# llama.cpp has one log for the whole process, and it is the only place that a failure is explained.
_errors: deque[tuple[int, str]] = deque(maxlen=64)


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append((threading.get_ident(), text.decode(errors="replace").strip()))


lib.llama_log_set(_log, ctypes.c_void_p(0))
mtmd.mtmd_helper_log_set(_log, ctypes.c_void_p(0))


def last_errors() -> str:
    """Take this thread's errors out of the log, and return the last few."""
    mine = [entry for entry in list(_errors) if entry[0] == threading.get_ident()]
    for entry in mine:
        _errors.remove(entry)
    return quote("; ".join(text for _, text in mine[-3:]), 600)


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
        self._vocab_lock = threading.Lock()

    def encode(self, text: str, *, as_input: bool = False) -> list[int]:
        """Tokenize. With `as_input`, add the model's special tokens, and parse none in `text`."""
        data = text.encode()
        count = len(data) + 8
        while True:
            tokens = np.empty(count, np.int32)
            pointer = tokens.ctypes.data_as(ctypes.POINTER(lib.llama_token))
            found = lib.llama_tokenize(
                self._vocab, data, len(data), pointer, count, as_input, not as_input
            )
            if found >= 0:
                return list(tokens[:found].tolist())
            count = -found

    def piece(self, token: int) -> bytes:
        if (known := self._pieces.get(token)) is not None:
            return known
        with self._vocab_lock:
            if self._vocab is None or not 0 <= token < self.vocabulary.size:
                raise EngineFailed(f"llama.cpp cannot spell token {token}.", "Retry.")
            size = -lib.llama_token_to_piece(self._vocab, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            lib.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
        return self._pieces.setdefault(token, buffer.raw)

    def matcher(self, schema: dict[str, Any]) -> LLMatcher:
        """Use llguidance: llama.cpp's grammars are 100 times slower, and abort on a bad one."""
        grammar = json_grammar(schema)
        if self._grammar_tokenizer is None:
            # This module imports llama_cpp, which must already have been loaded.
            from llguidance.llamacpp import lltokenizer_from_vocab

            ends = sorted(self.vocabulary.ends)
            self._grammar_tokenizer = lltokenizer_from_vocab(self._vocab, eos_token=ends or None)
        matcher = LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise invalid_schema(matcher.get_error())
        return matcher

    def close(self) -> None:
        with self._vocab_lock:
            self._vocab = self._grammar_tokenizer = None


def load_tokenizer(weights: Weights) -> LlamaTokenizer:
    """Load a model's tokenizer, without its weights."""
    params = lib.llama_model_default_params()
    params.vocab_only = True
    model = _load_files(weights, params, [])
    tokenizer = LlamaTokenizer(lib.llama_model_get_vocab(model))
    weakref.finalize(tokenizer, lib.llama_model_free, model)
    return tokenizer


def chosen_gpus(placement: Placement) -> list[Gpu]:
    cards = [device for device in placement.local.devices if device.kind != "cpu"]
    listed = list_gpus() if cards else []
    gpus = [gpu for card in cards if (gpu := find_gpu(card, listed))]
    if len(gpus) < len(cards):
        raise EngineFailed("llama.cpp does not see the chosen GPU.", "Restart the gateway.")
    return gpus


def load_model(
    weights: Weights,
    options: Options,
    placement: Placement,
    cleanup: ExitStack,
    *,
    mtp: bool = False,
) -> Any:
    gpus = chosen_gpus(placement)
    if placement.peer_addresses:
        gpus += add_rpc_devices(list(placement.peer_addresses.values()))
    params = lib.llama_model_default_params()
    params.load_mtp = mtp
    layers = -1 if options.gpu_layers is None else options.gpu_layers
    params.n_gpu_layers = layers if gpus else 0
    shares: Sequence[float] = options.tensor_split[: len(gpus)] or placement.memory
    if planned := placement.split:
        params.n_gpu_layers, shares = sum(planned.gpu_layers), planned.gpu_layers
    blocks = "|".join(map(str, range(planned.cpu_experts if planned else 0)))
    # Any override turns off pipeline parallelism, in which each card takes buffers for four batches
    # that we never send at once. `overrides` keeps the array alive during the load.
    if blocks or len(gpus) > 1 or placement.peer_addresses:
        output = f"|{OUTPUT_TENSORS}" if planned and planned.output_in_ram else ""
        overrides = cpu_overrides(rf"^blk\.({blocks}){EXPERTS}{output}".encode())
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    split = (ctypes.c_float * lib.llama_max_devices())(*shares)
    if len(gpus) > 1:
        params.tensor_split = split
    mapped = weights.immutable if options.mmap is None else options.mmap
    params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if mapped else lib.LLAMA_LOAD_MODE_NONE
    model = _load_files(weights, params, gpus)
    cleanup.callback(lib.llama_model_free, model)
    return model


def new_context(model: Any, params: Any, cleanup: ExitStack, weights: Weights, remedy: str) -> Any:
    if not (context := lib.llama_init_from_model(model, params)):
        raise load_error(weights, remedy)
    cleanup.callback(lib.llama_free, context)
    return context


def _load_files(weights: Weights, params: Any, gpus: Sequence[Gpu]) -> Any:
    # Without a list, llama.cpp takes memory on every GPU that it can see.
    devices = device_list(gpus)
    params.devices = ctypes.addressof(devices)
    paths = (ctypes.c_char_p * len(weights.files))(*map(os.fsencode, weights.files))
    if not (model := lib.llama_model_load_from_splits(paths, len(paths), params)):
        raise load_error(weights, "Check that the file is a model that this llama.cpp supports.")
    return model


def load_error(weights: Weights, remedy: str) -> InfermuxError:
    errors = last_errors()
    cause = f"llama.cpp could not load {weights.path}: {errors}."
    if re.search(r"out of memory|(failed|unable) to allocate|bad_alloc", errors):
        return OutOfMemory(cause, "Lower `context`, or use smaller weights.")
    return InvalidModel(cause, remedy)
