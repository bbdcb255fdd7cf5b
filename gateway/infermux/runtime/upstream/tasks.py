"""Embeddings, reranking and transcription, as OpenAI-style servers take and answer them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from infermux.core.errors import EngineFailed, InvalidRequest
from infermux.core.operations import Embeddings, Scores, Segment, Transcribe, Transcript

T = TypeVar("T")
Input = TypeVar("Input", bound=str | tuple[int, ...])
# Below the smallest limits that servers are known to have: 100 documents, and a body of 2 MB.
_MOST_INPUTS, _MOST_CHARACTERS = 64, 250_000


class _Usage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Vector(Struct):
    index: int
    embedding: list[float]


class _Score(Struct):
    index: int
    relevance_score: float


class _Reply(Struct):
    data: list[_Vector] = []
    results: list[_Score] = []
    usage: _Usage | None = None

    @property
    def tokens(self) -> int:
        usage = self.usage or _Usage()
        return max(usage.prompt_tokens or usage.total_tokens or 0, 0)


class _Transcript(Struct):
    text: str
    language: str | None = None
    segments: list[Segment] | None = None


def batches(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    batch: list[Input] = []
    size = 0
    for item in inputs:
        if batch and (len(batch) == _MOST_INPUTS or size + len(item) > _MOST_CHARACTERS):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += len(item)
    yield batch


def read_embeddings(body: bytes, count: int) -> Embeddings:
    reply = _decoded(body, _Reply)
    return Embeddings(_in_order([(v.index, v.embedding) for v in reply.data], count), reply.tokens)


def read_scores(body: bytes, count: int) -> Scores:
    reply = _decoded(body, _Reply)
    pairs = [(score.index, score.relevance_score) for score in reply.results]
    return Scores(_in_order(pairs, count), reply.tokens)


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))


def audio_fields(task: Transcribe) -> dict[str, Any]:
    fields = {"language": task.language, "prompt": task.prompt, "temperature": task.temperature}
    if task.timestamps:
        fields |= {"response_format": "verbose_json", "timestamp_granularities[]": "segment"}
    return {name: value for name, value in fields.items() if value is not None}


def read_transcript(body: bytes, task: Transcribe) -> Transcript:
    reply = _decoded(body, _Transcript)
    if task.timestamps and reply.text.strip() and not reply.segments:
        raise InvalidRequest(
            "This model's server gives no timestamps.",
            "Ask for json or text.",
            param="response_format",
        )
    return Transcript(reply.text, reply.language, reply.segments or [])


def _decoded(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise EngineFailed(
            f"The server's reply is not an OpenAI-style one ({error}).", "Check its log."
        ) from None


def _in_order(pairs: list[tuple[int, T]], count: int) -> list[T]:
    if sorted(index for index, _ in pairs) != list(range(count)):
        raise EngineFailed("The server did not answer each input once.", "Check its log.")
    found = dict(pairs)
    return [found[index] for index in range(count)]
