"""Embeddings and reranking, on OpenVINO's runtime itself.

GenAI's pipelines for these cut long inputs without a word, and crash on a dozen documents.
"""

from typing import Any

import numpy as np

from infermux.sdk import (
    ContextLengthExceeded,
    InvalidRequest,
    JsonTokenizer,
    Metadata,
    TaskBackend,
    sigmoid,
)


class Encoder(TaskBackend):
    def __init__(
        self, model: Any, tokenizer: JsonTokenizer, metadata: Metadata, context: int
    ) -> None:
        self._request = model.create_infer_request()
        self._inputs = {name for port in model.inputs for name in port.names}
        self._pooled = any("sentence_embedding" in port.names for port in model.outputs)
        self._tokenizer = tokenizer
        self._pooling = metadata.pooling
        self._window = min(context, metadata.context or context)

    def embed(self, item: str | tuple[int, ...]) -> tuple[list[float], int]:
        tokens = self._tokenizer.encode_input(item)[0] if isinstance(item, str) else list(item)
        outputs = self._infer(tokens, [0] * len(tokens))
        if self._pooled:
            return outputs["sentence_embedding"][0].tolist(), len(tokens)
        states = outputs[0][0]
        chosen = {"cls": states[:1], "last": states[-1:], "mean": states}[self._pooling]
        return chosen.mean(axis=0).tolist(), len(tokens)

    def score(self, query: str, document: str) -> tuple[float, int]:
        tokens, types = self._tokenizer.encode_input(query, document)
        *others, logit = self._infer(tokens, types)[0][0].tolist()
        # With two labels, the second means relevant.
        return sigmoid(logit - max(others, default=0)), len(tokens)

    def _infer(self, tokens: list[int], types: list[int]) -> Any:
        if len(tokens) > self._window:
            raise ContextLengthExceeded.of(len(tokens), self._window)
        if not tokens or not all(0 <= token < self._tokenizer.vocabulary.size for token in tokens):
            cause = "An input has no tokens, or one that this model lacks."
            raise InvalidRequest(cause, "Send text.", param="input")
        given = {
            "input_ids": tokens,
            "attention_mask": [1] * len(tokens),
            "token_type_ids": types,
            "position_ids": range(len(tokens)),
        }
        return self._request.infer(
            {name: np.array([row], np.int64) for name, row in given.items() if name in self._inputs}
        )

    def close(self) -> None:
        self._request = None
