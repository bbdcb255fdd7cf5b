"""OpenAI-style requests and replies for every operation but generating text."""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from infermux.core.errors import EngineFailed, InvalidRequest
from infermux.core.operations import (
    Embed,
    Embeddings,
    GenerateImage,
    Rerank,
    Scores,
    Segment,
    Speak,
    Transcribe,
    Transcript,
)

T = TypeVar("T")
Input = TypeVar("Input", bound=str | tuple[int, ...])
# Below the smallest limits that servers are known to have: 100 documents, and a body of 2 MB.
_MAX_BATCH_INPUTS = 64
_MAX_BATCH_CHARACTERS = 250_000
MATCH_AND_MISS = Rerank(
    query="What is the capital of France?",
    documents=("Paris is the capital of France.", "Whisk two eggs with a pinch of salt."),
)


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


class _Word(Struct):
    start: float
    end: float
    word: str


class _Segment(Struct):
    start: float
    end: float
    text: str


class _Image(Struct):
    b64_json: str | None = None
    url: str | None = None


class _Images(Struct):
    data: Annotated[list[_Image], msgspec.Meta(min_length=1)]


class _Transcript(Struct):
    text: str
    language: str | None = None
    segments: list[_Segment] | None = None
    words: list[_Word] | None = None


def batches(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    batch: list[Input] = []
    size = 0
    for item in inputs:
        if batch and (len(batch) == _MAX_BATCH_INPUTS or size + len(item) > _MAX_BATCH_CHARACTERS):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += len(item)
    yield batch


def read_embeddings(body: bytes, count: int) -> Embeddings:
    reply = _decode(body, _Reply)
    return Embeddings(_in_order([(v.index, v.embedding) for v in reply.data], count), reply.tokens)


def read_scores(body: bytes, count: int) -> Scores:
    reply = _decode(body, _Reply)
    pairs = [(score.index, score.relevance_score) for score in reply.results]
    return Scores(_in_order(pairs, count), reply.tokens)


def are_logits(found: Scores) -> bool:
    return not all(0 <= score <= 1 for score in found.scores)


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))


def prompt_fields(task: Embed) -> dict[str, Any]:
    return _without_none({"prompt_name": task.prompt_name, "input_type": task.input_type})


def audio_fields(task: Transcribe) -> dict[str, Any]:
    fields: dict[str, Any] = {"language": task.language, "prompt": task.prompt}
    fields["temperature"] = task.temperature
    if task.timestamps:
        fields["response_format"] = "verbose_json"
        fields["timestamp_granularities[]"] = ["segment", "word"] if task.words else "segment"
    # The gateway's form parser joined each list's values with commas.
    lists = {
        name: str(value).split(",") for name, value in task.extra.items() if name.endswith("[]")
    }
    return task.extra | lists | _without_none(fields)


def speech_fields(task: Speak) -> dict[str, Any]:
    fields = {"input": task.text, "voice": task.voice, "instructions": task.instructions}
    return task.extra | _without_none(
        fields | {"response_format": task.format, "speed": task.speed}
    )


def image_fields(task: GenerateImage, done: int) -> dict[str, Any]:
    """Build the request for the images after the first `done`. Some servers make one at a time."""
    fields = {
        "prompt": task.prompt,
        "negative_prompt": task.negative_prompt,
        "n": task.count - done,
        "size": task.size and f"{task.size[0]}x{task.size[1]}",
        "seed": None if task.seed is None else task.seed + done,
        "num_inference_steps": task.steps,
        "guidance_scale": task.guidance,
        "response_format": "b64_json",
    }
    return task.extra | _without_none(fields)


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read_images(body: bytes) -> list[bytes]:
    """Decode a reply's base64 images. An image's URL is never fetched."""
    found = []
    for image in _decode(body, _Images).data:
        try:
            found.append(base64.b64decode(image.b64_json or (image.url or "").split("base64,")[1]))
        except (ValueError, IndexError):
            cause = "The server sent no image in base64."
            raise EngineFailed(cause, "Have it honour `response_format: b64_json`.") from None
    return found


def read_transcript(body: bytes, task: Transcribe) -> Transcript:
    reply, whole = _decode(body, _Transcript), _decode(body, dict[str, Any])
    segments = [
        Segment(one.start, one.end, one.text, _other_fields(one, raw))
        for one, raw in zip(reply.segments or (), whole.get("segments") or (), strict=True)
    ]
    words = [
        Segment(one.start, one.end, one.word, _other_fields(one, raw))
        for one, raw in zip(reply.words or (), whole.get("words") or (), strict=True)
    ]
    if words and not segments:
        # OpenAI's own API gives no segments beside words.
        segments = [Segment(words[0].start, words[-1].end, reply.text)]
    if task.timestamps and reply.text.strip() and not segments:
        raise InvalidRequest(
            "This model's server gives no timestamps.",
            "Ask for json or text.",
            param="response_format",
        )
    return Transcript(reply.text, reply.language, segments, words, _other_fields(reply, whole))


def _other_fields(known: Struct, raw: dict[str, Any]) -> dict[str, Any]:
    return _without_none({name: raw[name] for name in raw if name not in known.__struct_fields__})


def _decode(body: bytes, kind: type[T]) -> T:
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
