"""OpenAI's /v1/embeddings."""

import base64
import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from infermux.api.dialects.chat.decode import parse_prompts
from infermux.api.dialects.chat.wire import Prompts
from infermux.core.dialect import Endpoint, OperationSpec, TaskCall, parse_body
from infermux.core.errors import InvalidRequest
from infermux.core.limits import Limits
from infermux.core.operations import Embed, Embeddings
from infermux.core.record import Record

# vLLM's field: the tokens to cut an input to, or -1 for the model's own limit.
Truncation = Annotated[int, Meta(ge=-1)] | None


class EmbeddingBody(Struct):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: Truncation = None
    prompt_name: str | None = None
    input_type: str | None = None


class Vector(Struct):
    index: int
    embedding: list[float] | str
    object: str = "embedding"


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    model: str
    data: list[Vector]
    usage: InputUsage
    object: str = "list"


def check_inputs(count: int, limits: Limits, param: str) -> None:
    if count > limits.inputs:
        raise InvalidRequest(
            f"`{param}` has more than {limits.inputs} items.",
            "Send fewer, or raise `limits.inputs`.",
            param=param,
        )


def truncation_fields(tokens: int | None) -> dict[str, Any]:
    """Convert `truncate_prompt_tokens` to a task's fields."""
    if tokens == 0:
        cause, name = "`truncate_prompt_tokens` is 0.", "truncate_prompt_tokens"
        raise InvalidRequest(cause, "Send -1 for the model's limit.", param=name)
    return {"truncate": tokens is not None, "max_tokens": None if tokens == -1 else tokens}


def unit_vectors(answer: Embeddings, dimensions: int | None) -> Any:
    """Cut the vectors to `dimensions` and normalise them, as an array of float32."""
    import numpy as np

    vectors = np.array(answer.vectors, np.float64)
    if (dimensions or 0) > vectors.shape[1]:
        cause = f"This model's embeddings have only {vectors.shape[1]} dimensions."
        raise InvalidRequest(cause, "Ask for no more.", param="dimensions")
    vectors = vectors[:, :dimensions]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors.astype("<f4")


def decode_embeddings(raw: dict[str, Any], limits: Limits, record: Record) -> TaskCall:
    body = parse_body(raw, EmbeddingBody)
    inputs = parse_prompts(body.input, "input")
    check_inputs(len(inputs), limits, "input")
    task = Embed(
        model=body.model or "",
        # An engine is never given an empty input. Most tokenizers drop the space.
        inputs=tuple(item or " " for item in inputs),
        prompt_name=body.prompt_name,
        input_type=body.input_type,
        **truncation_fields(body.truncate_prompt_tokens),
    )

    def render(answer: Embeddings) -> bytes:
        as_base64 = body.encoding_format == "base64"
        data = [
            Vector(index, base64.b64encode(row.tobytes()).decode() if as_base64 else row.tolist())
            for index, row in enumerate(unit_vectors(answer, body.dimensions))
        ]
        usage = InputUsage(answer.tokens, answer.tokens)
        return msgspec.json.encode(EmbeddingList(record.model, data, usage))

    return TaskCall(task, render)


def _is_sound(task: Embed, answer: Embeddings) -> bool:
    vectors = answer.vectors
    whole = len(vectors) == len(task.inputs) and len(set(map(len, vectors))) == 1
    return whole and all(vector and math.isfinite(sum(vector)) for vector in vectors)


EMBED = OperationSpec(
    name="embed",
    task=Embed,
    answer=Embeddings,
    is_sound=_is_sound,
    endpoints=(
        Endpoint(
            name="embeddings",
            path="/v1/embeddings",
            summary="Turn texts into vectors of length 1.",
            decode=decode_embeddings,
            body=EmbeddingBody,
            reply=EmbeddingList,
        ),
    ),
)
