"""Embeddings and reranking, on OpenVINO's runtime itself.

GenAI's pipelines for these truncate long inputs silently, and crash on a dozen documents.
"""

from typing import Any

import numpy as np

from infermux.sdk import (
    EncoderBackend,
    InvalidModel,
    JsonTokenizer,
    Weights,
    quote,
    read_metadata,
    read_modules,
    sigmoid,
)
from infermux_plugins.openvino.pooling import Pooling

# For each stream. On a CPU, a larger batch is no quicker, and does not fit in its caches.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 4096
_INPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids", "position_ids"})


class OpenVinoEncoder(EncoderBackend):
    def __init__(
        self, model: Any, weights: Weights, context: int, *, streams: int, on_cpu: bool
    ) -> None:
        self._tokenizer, metadata = JsonTokenizer(weights), read_metadata(weights)
        self.window = min(context, metadata.positions or context)
        self.vocabulary_size = self._tokenizer.vocabulary.size
        self._requests = [model.create_infer_request() for _ in range(streams)]
        self._inputs = {name for port in model.inputs for name in port.names}
        if unknown := [port.any_name for port in model.inputs if not port.names & _INPUTS]:
            raise InvalidModel(
                f"The model's graph needs the input {quote(unknown[0])}, which is unknown here.",
                "Use another export of it, or serve it with vLLM.",
            )
        self._pooled = any("sentence_embedding" in port.names for port in model.outputs)
        modules = read_modules(weights.path)
        self._lower_case, self._pooling = modules.lower_case, Pooling(modules, metadata.pooling)
        if "attention_mask" in self._inputs:
            each = _CPU_BATCH_TOKENS if on_cpu else min(self.window * 2, _GPU_BATCH_TOKENS)
            self.batch_tokens = each * streams

    def tokenize(self, text: str, document: str | None = None) -> tuple[list[int], list[int]]:
        if self._lower_case:
            text, document = text.lower(), document and document.lower()
        # sentence-transformers strips a single text, but not a pair.
        if document is None:
            text = text.strip() or text
        return self._tokenizer.encode_input(text, document)

    def vectors(self, batch: list[list[int]], prefix: int) -> list[list[float]]:
        count = min(len(self._requests), len(batch))
        parts = [(self._requests[at], batch[at::count]) for at in range(count)]
        for request, rows in parts:
            request.start_async(self._tensors(rows, [[0]] * len(rows)))
        found: list[list[float]] = [[]] * len(batch)
        for at, (request, rows) in enumerate(parts):
            request.wait()
            if self._pooled:
                found[at::count] = request.get_tensor("sentence_embedding").data.tolist()
            else:
                states = zip(request.get_output_tensor(0).data, rows, strict=True)
                found[at::count] = [self._pooling(own[: len(row)], prefix) for own, row in states]
        return found

    def relevance(self, tokens: list[int], types: list[int]) -> float:
        *others, logit = self._requests[0].infer(self._tensors([tokens], [types]))[0][0].tolist()
        # With two labels, the second means relevant.
        return sigmoid(logit - max(others, default=0))

    def _tensors(self, rows: list[list[int]], kinds: list[list[int]]) -> dict[str, Any]:
        ids, present, types = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for at, (row, kind) in enumerate(zip(rows, kinds, strict=True)):
            ids[at, : len(row)], present[at, : len(row)], types[at, : len(row)] = row, 1, kind
        given = {
            "input_ids": ids,
            "attention_mask": present,
            "token_type_ids": types,
            "position_ids": present.cumsum(axis=1) - 1,
        }
        return {name: tensor for name, tensor in given.items() if name in self._inputs}

    def close(self) -> None:
        self._requests = []
