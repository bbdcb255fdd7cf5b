"""Embeddings and reranking from a GGUF."""

import ctypes
import re
from contextlib import ExitStack
from typing import Any

import gguf
import numpy as np

from infermux.sdk import (
    EncoderBackend,
    EngineFailed,
    Placement,
    Weights,
    read_header,
    read_metadata,
    sigmoid,
)
from infermux_plugins.llamacpp.api import lib
from infermux_plugins.llamacpp.library import LlamaTokenizer, last_errors, load_model, new_context
from infermux_plugins.llamacpp.options import Options

# A longer run with no space overflows some tokenizers' stacks, so spaces are inserted.
_LONG_RUN = re.compile(r"(?<!\S)\S{4097,}")
_PLACEHOLDERS = re.compile(r"(\{query\}|\{document\})")


class Encoder(EncoderBackend):
    def __init__(self, task: str, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        metadata, ranks = read_metadata(weights), task == "rerank"
        self.window = min(placement.context, metadata.context or placement.context)
        self._template = read_header(weights.path).get("tokenizer.chat_template.rerank")
        self._type_embeddings = _read_type_embeddings(weights) if ranks else None
        # Qwen3's rerankers end in a softmax over "yes" and "no".
        self._has_softmax = metadata.architecture.startswith("qwen3")
        params = lib.llama_context_default_params()
        # An encoder aborts on an input that is not all in one batch.
        params.n_ctx = params.n_batch = params.n_ubatch = self.window
        self._threads = self._max_threads = placement.threads
        params.embeddings = params.no_perf = True
        pooling = "RANK" if ranks else metadata.pooling.upper()
        params.pooling_type = getattr(lib, f"LLAMA_POOLING_TYPE_{pooling}")
        with ExitStack() as cleanup:
            self._model = load_model(weights, options, placement, cleanup)
            self._context = new_context(self._model, params, cleanup, weights, "Lower `context`.")
            self._cleanup = cleanup.pop_all()
        vocab = lib.llama_model_get_vocab(self._model)
        self._tokenizer = LlamaTokenizer(vocab)
        self.vocabulary_size = self._tokenizer.vocabulary.size
        # RoBERTa ends a query with two markers, and BERT with one.
        doubled = lib.llama_vocab_get_add_sep(vocab) and lib.llama_vocab_get_add_eos(vocab)
        self._separator = [lib.llama_vocab_sep(vocab)] if doubled else []

    def tokenize(self, text: str, document: str | None = None) -> tuple[list[int], list[int]]:
        if document is not None and self._template:
            given, tokens = {"{query}": text, "{document}": document}, []
            for part in _PLACEHOLDERS.split(self._template):
                tokens += self._bare(given[part]) if part in given else self._tokenizer.encode(part)
            return tokens, [0] * len(tokens)
        first, second = self._marked(text), []
        if document is not None:
            second = self._separator + self._marked(document)[self._tokenizer.vocabulary.add_bos :]
        return first + second, [0] * len(first) + [1] * len(second)

    def _marked(self, text: str) -> list[int]:
        return self._tokenizer.encode(_split_long_runs(text), as_input=True)

    def _bare(self, text: str) -> list[int]:
        opening, tokens = int(self._tokenizer.vocabulary.add_bos), self._marked(text)
        return tokens[opening : len(tokens) - len(self._marked("")) + opening]

    def vectors(self, batch: list[list[int]], prefix: int) -> list[list[float]]:
        width = lib.llama_model_n_embd_out(self._model)
        return [self._pooled(tokens, [])[:width] for tokens in batch]

    def relevance(self, tokens: list[int], types: list[int]) -> float:
        *others, last = self._pooled(tokens, types)[: lib.llama_model_n_cls_out(self._model)]
        return float(others[0]) if self._has_softmax else sigmoid(last - max(others, default=0))

    def _pooled(self, tokens: list[int], types: list[int]) -> Any:
        if memory := lib.llama_get_memory(self._context):
            lib.llama_memory_clear(memory, False)
        lib.llama_set_n_threads(self._context, self._threads, self._threads)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = lib.llama_batch_get_one(ids, len(tokens))
        if self._type_embeddings:
            # llama.cpp gives every token type 0, so pass embeddings with the types already added.
            rows, kind, shifts = self._type_embeddings
            given = np.ascontiguousarray(gguf.dequantize(rows[tokens], kind) + shifts[types], "f4")
            batch.token, batch.embd = None, given.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        failed = lib.llama_decode(self._context, batch)
        if failed or not (found := lib.llama_get_embeddings_seq(self._context, 0)):
            raise EngineFailed(f"llama.cpp gave no embedding: {last_errors()}.", "Retry.")
        return found

    def use_threads(self, count: int) -> None:
        self._threads = min(count, self._max_threads)

    def close(self) -> None:
        self._tokenizer.close()
        self._cleanup.close()


def _split_long_runs(text: str) -> str:
    def broken(run: re.Match[str]) -> str:
        return " ".join(run[0][at : at + 4096] for at in range(0, len(run[0]), 4096))

    return _LONG_RUN.sub(broken, text)


def _read_type_embeddings(weights: Weights) -> tuple[Any, Any, Any] | None:
    """Return the token embeddings, their GGML type, and each token type's offset, if any."""
    shapes = {tensor.name: tensor.shape for tensor in read_header(weights.path).tensors}
    if shapes.get("token_types.weight", ())[1:] != (2,) or "token_embd.weight" not in shapes:
        return None
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(weights.path).tensors}
    words, types = tensors["token_embd.weight"], tensors["token_types.weight"]
    added = gguf.dequantize(types.data, types.tensor_type)
    return np.array(words.data), words.tensor_type, added - added[0]
