"""Embeddings and reranking from a GGUF."""

import ctypes
import re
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
from infermux_plugins.llamacpp.library import (
    LlamaTokenizer,
    chosen_gpus,
    last_errors,
    load_error,
    load_model,
)
from infermux_plugins.llamacpp.options import Options

# A longer run with no space overflows some tokenizers' stacks, so it is given one.
_LONG_RUN = re.compile(r"(?<!\S)\S{4097,}")
_SLOTS = re.compile(r"(\{query\}|\{document\})")


class Encoder(EncoderBackend):
    def __init__(self, task: str, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        metadata, ranks = read_metadata(weights), task == "rerank"
        self.window = min(placement.context, metadata.context or placement.context)
        self._template = read_header(weights.path).get("tokenizer.chat_template.rerank")
        self._typed = _typed_embeddings(weights) if ranks else None
        # These heads end in a softmax over "yes" and "no".
        self._gives_chance = metadata.architecture.startswith("qwen3")
        self._model: Any = load_model(weights, options, placement, chosen_gpus(placement))
        params = lib.llama_context_default_params()
        # An encoder aborts on an input that is not all in one batch.
        params.n_ctx = params.n_batch = params.n_ubatch = self.window
        self._threads = self._most_threads = placement.threads
        params.embeddings = params.no_perf = True
        pooling = "RANK" if ranks else metadata.pooling.upper()
        params.pooling_type = getattr(lib, f"LLAMA_POOLING_TYPE_{pooling}")
        self._context = lib.llama_init_from_model(self._model, params)
        if not self._context:
            lib.llama_model_free(self._model)
            raise load_error(weights, "Lower `context`.")
        vocab = lib.llama_model_get_vocab(self._model)
        self._tokenizer = LlamaTokenizer(vocab)
        self.vocabulary_size = self._tokenizer.vocabulary.size
        # RoBERTa ends a query with two markers, and BERT with one.
        doubled = lib.llama_vocab_get_add_sep(vocab) and lib.llama_vocab_get_add_eos(vocab)
        self._between = [lib.llama_vocab_sep(vocab)] if doubled else []

    def tokenize(self, text: str, document: str | None = None) -> tuple[list[int], list[int]]:
        if document is not None and self._template:
            given, tokens = {"{query}": text, "{document}": document}, []
            for part in _SLOTS.split(self._template):
                tokens += (
                    self._plain(given[part]) if part in given else self._tokenizer.encode(part)
                )
            return tokens, [0] * len(tokens)
        first, second = self._whole(text), []
        if document is not None:
            second = self._between + self._whole(document)[self._tokenizer.vocabulary.add_bos :]
        return first + second, [0] * len(first) + [1] * len(second)

    def _whole(self, text: str) -> list[int]:
        return self._tokenizer.encode(_spaced(text), as_input=True)

    def _plain(self, text: str) -> list[int]:
        opening, tokens = int(self._tokenizer.vocabulary.add_bos), self._whole(text)
        return tokens[opening : len(tokens) - len(self._whole("")) + opening]

    def vectors(self, batch: list[list[int]], prefix: int) -> list[list[float]]:
        width = lib.llama_model_n_embd_out(self._model)
        return [self._pooled(tokens, [])[:width] for tokens in batch]

    def relevance(self, tokens: list[int], types: list[int]) -> float:
        *others, last = self._pooled(tokens, types)[: lib.llama_model_n_cls_out(self._model)]
        return float(others[0]) if self._gives_chance else sigmoid(last - max(others, default=0))

    def _pooled(self, tokens: list[int], types: list[int]) -> Any:
        if memory := lib.llama_get_memory(self._context):
            lib.llama_memory_clear(memory, False)
        lib.llama_set_n_threads(self._context, self._threads, self._threads)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = lib.llama_batch_get_one(ids, len(tokens))
        if self._typed:
            # llama.cpp takes every token for the query's, so it is given their embeddings instead.
            rows, kind, shifts = self._typed
            given = np.ascontiguousarray(gguf.dequantize(rows[tokens], kind) + shifts[types], "f4")
            batch.token, batch.embd = None, given.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        failed = lib.llama_decode(self._context, batch)
        if failed or not (found := lib.llama_get_embeddings_seq(self._context, 0)):
            raise EngineFailed(f"llama.cpp gave no embedding: {last_errors()}.", "Retry.")
        return found

    def use_threads(self, count: int) -> None:
        self._threads = min(count, self._most_threads)

    def close(self) -> None:
        self._tokenizer.close()
        lib.llama_free(self._context)
        lib.llama_model_free(self._model)


def _spaced(text: str) -> str:
    def broken(run: re.Match[str]) -> str:
        return " ".join(run[0][at : at + 4096] for at in range(0, len(run[0]), 4096))

    return _LONG_RUN.sub(broken, text)


def _typed_embeddings(weights: Weights) -> tuple[Any, Any, Any] | None:
    """For a model with token types: its embeddings, their type, and what each token type adds."""
    shapes = {tensor.name: tensor.shape for tensor in read_header(weights.path).tensors}
    if shapes.get("token_types.weight", ())[1:] != (2,) or "token_embd.weight" not in shapes:
        return None
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(weights.path).tensors}
    words, types = tensors["token_embd.weight"], tensors["token_types.weight"]
    added = gguf.dequantize(types.data, types.tensor_type)
    return np.array(words.data), words.tensor_type, added - added[0]
