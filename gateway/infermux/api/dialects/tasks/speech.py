"""OpenAI's /v1/audio/speech."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from infermux.api.dialects.chat.encode import error_event
from infermux.api.dialects.sse import EVENT_STREAM, plain_event
from infermux.core.dialect import Endpoint, OperationSpec, StreamCall, parse_body
from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.limits import Limits
from infermux.core.operations import Speak, Speech, SpeechFormat
from infermux.core.record import Record


class CustomVoice(Struct):
    id: str


class SpeechBody(Struct):
    input: Annotated[str, Meta(pattern=r"\S")]
    model: str | None = None
    voice: str | CustomVoice | None = None
    response_format: SpeechFormat | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    instructions: str | None = None
    stream_format: Literal["audio", "sse"] | None = None


class _AudioWriter:
    def piece(self, answer: Speech) -> bytes:
        return answer.data

    def end(self) -> bytes:
        return b""

    def error(self, error: InfermuxError) -> None:
        return None


class _EventWriter:
    def piece(self, answer: Speech) -> bytes:
        audio = base64.b64encode(answer.data).decode()
        return plain_event({"type": "speech.audio.delta", "audio": audio}) if audio else b""

    def end(self) -> bytes:
        usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
        return plain_event({"type": "speech.audio.done", "usage": usage})

    def error(self, error: InfermuxError) -> bytes:
        return error_event(error)


def decode_speech(raw: dict[str, Any], limits: Limits, record: Record) -> StreamCall:
    body = parse_body(raw, SpeechBody)
    if len(body.input) > limits.speech_characters:
        raise InvalidRequest(
            f"`input` has more than {limits.speech_characters:,} characters.",
            "Split it, or raise `limits.speech_characters`.",
            param="input",
        )
    task = Speak(
        model=body.model or "",
        text=body.input,
        voice=body.voice.id if isinstance(body.voice, CustomVoice) else body.voice or None,
        format=body.response_format or "mp3",
        speed=body.speed or 1.0,
        instructions=body.instructions or None,
    )
    if body.stream_format == "sse":
        return StreamCall(task, _EventWriter(), EVENT_STREAM)
    subtype = "mpeg" if task.format == "mp3" else task.format
    return StreamCall(task, _AudioWriter(), f"audio/{subtype}")


SPEAK = OperationSpec(
    name="speak",
    task=Speak,
    answer=Speech,
    endpoints=(
        Endpoint(
            name="speech",
            path="/v1/audio/speech",
            summary="Read a text aloud.",
            decode=decode_speech,
            stream_type="audio/*",
            body=SpeechBody,
            reply=None,
        ),
    ),
)
