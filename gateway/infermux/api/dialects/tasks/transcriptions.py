"""OpenAI's /v1/audio/transcriptions."""

import html
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from infermux.core.dialect import Endpoint, OperationSpec, TaskCall, parse_body
from infermux.core.errors import InvalidRequest
from infermux.core.limits import Limits
from infermux.core.operations import Segment, Transcribe, Transcript
from infermux.core.record import Record
from infermux.core.request import Media

_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
# Subtitles have two digits for hours, and a server's times may not even be finite.
_LATEST = 100 * 3600 - 1

# OpenAI's client requires these of a segment, and no engine here reports them.
_UNMEASURED: dict[str, object] = {"tokens": []} | dict.fromkeys(
    ("seek", "avg_logprob", "compression_ratio", "no_speech_prob"), 0
)


class TranscriptionForm(Struct):
    file: Annotated[bytes, Meta(min_length=1)]
    model: str = ""
    # "en-US" is read as "en".
    language: Annotated[str, Meta(pattern=r"^([A-Za-z]{2,3}([-_][A-Za-z0-9]+)*|auto)?\Z")] = ""
    prompt: str = ""
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False


class Transcription(Struct):
    text: str


def decode_transcription(raw: dict[str, Any], _: Limits, record: Record) -> TaskCall:
    form = parse_body(raw, TranscriptionForm, strict=False)
    if form.stream:
        raise InvalidRequest("Transcripts are not streamed.", "Leave it out.", param="stream")
    if "word" in raw.get("timestamp_granularities[]", ""):
        cause = "Only segments have timestamps."
        raise InvalidRequest(cause, 'Ask for "segment".', param="timestamp_granularities")
    language = form.language.lower().replace("_", "-").partition("-")[0]
    style = form.response_format
    task = Transcribe(
        model=form.model,
        audio=Media("audio", form.file, param="file"),
        language=None if language in ("", "auto") else language,
        prompt=form.prompt or None,
        temperature=form.temperature,
        timestamps=style not in ("json", "text"),
    )

    def render(answer: Transcript) -> bytes:
        text = answer.text.strip()
        if style == "json":
            return msgspec.json.encode(Transcription(text))
        if style != "verbose_json":
            return (f"{text}\n" if style == "text" else _subtitles(answer.segments, style)).encode()
        known = _UNMEASURED | {"temperature": task.temperature}
        segments = [
            {"id": n, **msgspec.to_builtins(s), **known} for n, s in enumerate(answer.segments)
        ]
        spoken = answer.language or task.language or ""
        facts = {"language": spoken, "duration": record.audio_seconds}
        return msgspec.json.encode(
            {"task": "transcribe", **facts, "text": text, "segments": segments}
        )

    kind = f"{_TYPES[style]}; charset=utf-8" if style in _TYPES else "application/json"
    return TaskCall(task, render, kind)


def _subtitles(segments: list[Segment], style: str) -> str:
    def moment(seconds: float) -> str:
        whole, part = divmod(round(min(max(0, seconds), _LATEST) * 1000), 1000)
        point = "," if style == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{part:03}"

    cues = ["WEBVTT\n\n"] if style == "vtt" else []
    for number, segment in enumerate((s for s in segments if s.text.strip()), start=1):
        # A blank line or an arrow would begin another cue.
        text = " ".join(segment.text.split())
        text = html.escape(text, quote=False) if style == "vtt" else text.replace("-->", "-- >")
        label = f"{number}\n" if style == "srt" else ""
        cues.append(f"{label}{moment(segment.start)} --> {moment(segment.end)}\n{text}\n\n")
    return "".join(cues)


TRANSCRIBE = OperationSpec(
    name="transcribe",
    task=Transcribe,
    answer=Transcript,
    endpoints=(
        Endpoint(
            name="transcriptions",
            path="/v1/audio/transcriptions",
            summary="Transcribe speech.",
            decode=decode_transcription,
            form=True,
            body=TranscriptionForm,
            reply=Transcription,
        ),
    ),
)
