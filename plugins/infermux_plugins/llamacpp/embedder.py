"""Embeddings from a GGUF."""

import ctypes
from typing import Any

import llama_cpp as lib

from infermux.sdk import (
    ContextLengthExceeded,
    EngineFailed,
    InvalidRequest,
    Placement,
    TaskBackend,
    Weights,
    read_metadata,
)
from infermux_plugins.llamacpp.library import (
    LlamaTokenizer,
    chosen_gpus,
    last_errors,
    load_error,
    load_model,
)
from infermux_plugins.llamacpp.options import Options


class Embedder(TaskBackend):
    def __init__(self, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        metadata = read_metadata(weights)
        self._window = min(placement.context, metadata.context or placement.context)
        self._model: Any = load_model(weights, options, placement, chosen_gpus(placement))
        params = lib.llama_context_default_params()
        # An encoder aborts on an input that is not all in one batch.
        params.n_ctx = params.n_batch = params.n_ubatch = self._window
        self._threads = self._most_threads = placement.threads
        params.embeddings = params.no_perf = True
        params.pooling_type = getattr(lib, f"LLAMA_POOLING_TYPE_{metadata.pooling.upper()}")
        self._context = lib.llama_init_from_model(self._model, params)
        if not self._context:
            lib.llama_model_free(self._model)
            raise load_error(weights, "Lower `context`.")
        self._tokenizer = LlamaTokenizer(lib.llama_model_get_vocab(self._model))

    def embed(self, item: str | tuple[int, ...]) -> tuple[list[float], int]:
        if isinstance(item, str):
            # A long run with no space overflows some tokenizers' stacks, and cannot fit anyway.
            if (longest := max(map(len, item.split()), default=0)) > 8192:
                raise ContextLengthExceeded.of(max(longest, self._window + 1), self._window)
            item = tuple(self._tokenizer.encode(item, as_input=True))
        if len(item) > self._window:
            raise ContextLengthExceeded.of(len(item), self._window)
        if not item or not all(0 <= token < self._tokenizer.vocabulary.size for token in item):
            cause = "An input has no tokens, or one that this model lacks."
            raise InvalidRequest(cause, "Send text.", param="input")
        if memory := lib.llama_get_memory(self._context):
            lib.llama_memory_clear(memory, False)
        lib.llama_set_n_threads(self._context, self._threads, self._threads)
        tokens = (ctypes.c_int32 * len(item))(*item)
        failed = lib.llama_decode(self._context, lib.llama_batch_get_one(tokens, len(item)))
        if failed or not (vector := lib.llama_get_embeddings_seq(self._context, 0)):
            raise EngineFailed(f"llama.cpp gave no embedding: {last_errors()}.", "Retry.")
        return vector[: lib.llama_model_n_embd_out(self._model)], len(item)

    def use_threads(self, count: int) -> None:
        self._threads = min(count, self._most_threads)

    def close(self) -> None:
        self._tokenizer.close()
        lib.llama_free(self._context)
        lib.llama_model_free(self._model)
