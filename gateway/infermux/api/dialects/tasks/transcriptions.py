"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations."""

import functools
import html
import re
import zlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from infermux.api.dialects.chat.encode import error_event
from infermux.api.dialects.sse import EVENT_STREAM, plain_event
from infermux.core.dialect import Endpoint, OperationSpec, StreamCall, TaskCall, parse_body
from infermux.core.errors import InfermuxError, InvalidRequest, quote
from infermux.core.limits import Limits
from infermux.core.operations import Segment, Transcribe, Transcript, Translate
from infermux.core.record import Record
from infermux.core.request import Media

_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
# Subtitles have two digits for hours, and a server's times may not even be finite.
_MAX_SUBTITLE_SECONDS = 100 * 3600 - 1

# OpenAI's client requires these fields, even from an engine that does not report them.
_SEGMENT_DEFAULTS = {"tokens": [], "seek": 0, "avg_logprob": 0, "no_speech_prob": 0}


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


class _DeltaWriter:
    """Writes an event for each segment, and then one with the whole text."""

    def __init__(self) -> None:
        self._sent: list[str] = []

    def piece(self, answer: Transcript) -> bytes:
        events = []
        for text in [segment.text for segment in answer.segments] or [answer.text]:
            if text := text if self._sent else text.lstrip():
                self._sent.append(text)
                events.append(plain_event({"type": "transcript.text.delta", "delta": text}))
        return b"".join(events)

    def end(self) -> bytes:
        return plain_event({"type": "transcript.text.done", "text": "".join(self._sent)})

    def error(self, error: InfermuxError) -> bytes:
        return error_event(error)


def _wants_words(raw: dict[str, Any], form: TranscriptionForm) -> bool:
    name = "timestamp_granularities"
    asked = set(re.findall(r"\w+", f"{raw.get(f'{name}[]', '')} {raw.get(name, '')}".lower()))
    if unknown := asked - {"word", "segment"}:
        cause = f"`{name}` has {quote(min(unknown))}."
        raise InvalidRequest(cause, 'Ask for "word", "segment" or both.', param=name)
    if "word" in asked and form.response_format != "verbose_json":
        cause = "Only verbose_json has the times of words."
        raise InvalidRequest(cause, "Ask for that `response_format`.", param=name)
    return "word" in asked


def decode(
    kind: type[Transcribe], raw: dict[str, Any], _: Limits, record: Record
) -> TaskCall | StreamCall:
    form = parse_body(raw, TranscriptionForm, strict=False)
    language = form.language.lower().replace("_", "-").partition("-")[0]
    style = form.response_format
    task = kind(
        model=form.model,
        audio=Media("audio", form.file, param="file"),
        language=None if language in ("", "auto") else language,
        prompt=form.prompt or None,
        temperature=form.temperature,
        timestamps=style not in ("json", "text"),
        words=_wants_words(raw, form),
        streamed=form.stream,
    )
    if form.stream:
        if task.timestamps:
            raise InvalidRequest(f"{style} is not streamed.", "Ask for json.", param="stream")
        return StreamCall(task, _DeltaWriter(), EVENT_STREAM)

    def render(answer: Transcript) -> bytes:
        text = answer.text.strip()
        if style == "json":
            return msgspec.json.encode({"text": text} | answer.details)
        if style != "verbose_json":
            return (f"{text}\n" if style == "text" else _subtitles(answer.segments, style)).encode()
        segments = [
            _segment_json(one, n, task.temperature) for n, one in enumerate(answer.segments)
        ]
        spoken = answer.language or task.language or ""
        facts = {"task": "transcribe", "language": spoken, "duration": record.audio_seconds}
        if kind is Translate:
            facts |= {"task": "translate", "language": "english"}
        if task.words:
            facts["words"] = _timed_words(answer)
        return msgspec.json.encode({**answer.details, **facts, "text": text, "segments": segments})

    if style in _TEXT_TYPES:
        return TaskCall(task, render, f"{_TEXT_TYPES[style]}; charset=utf-8")
    return TaskCall(task, render)


def _segment_json(segment: Segment, number: int, temperature: float) -> dict[str, Any]:
    data = segment.text.encode()
    # Whisper's own measure of how much a text repeats itself.
    ratio = len(data) / len(zlib.compress(data))
    figures = {"compression_ratio": ratio, "temperature": temperature}
    timed = {"id": number, "start": segment.start, "end": segment.end, "text": segment.text}
    return timed | _SEGMENT_DEFAULTS | figures | segment.details


def _timed_words(answer: Transcript) -> list[dict[str, object]]:
    if answer.text.strip() and not answer.words:
        cause = "This model gives no times for words."
        raise InvalidRequest(cause, 'Ask for "segment".', param="timestamp_granularities")
    return [
        {"word": w.text.strip(), "start": w.start, "end": w.end} | w.details for w in answer.words
    ]


def _subtitles(segments: list[Segment], style: str) -> str:
    def timestamp(seconds: float) -> str:
        whole, part = divmod(round(min(max(0, seconds), _MAX_SUBTITLE_SECONDS) * 1000), 1000)
        point = "," if style == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{part:03}"

    cues = ["WEBVTT\n\n"] if style == "vtt" else []
    for number, segment in enumerate((s for s in segments if s.text.strip()), start=1):
        # A blank line or an arrow would begin another cue.
        text = " ".join(segment.text.split())
        text = html.escape(text, quote=False) if style == "vtt" else text.replace("-->", "-- >")
        label = f"{number}\n" if style == "srt" else ""
        cues.append(f"{label}{timestamp(segment.start)} --> {timestamp(segment.end)}\n{text}\n\n")
    return "".join(cues)


def _operation(name: str, kind: type[Transcribe], route: str, summary: str) -> OperationSpec:
    endpoint = Endpoint(
        name=route,
        path=f"/v1/audio/{route}",
        summary=summary,
        decode=functools.partial(decode, kind),
        form=True,
        stream_type=EVENT_STREAM,
        body=TranscriptionForm,
        reply=Transcription,
    )
    return OperationSpec(name=name, task=kind, answer=Transcript, endpoints=(endpoint,))


TRANSCRIBE = _operation("transcribe", Transcribe, "transcriptions", "Transcribe speech.")
TRANSLATE = _operation("translate", Translate, "translations", "Translate speech into English.")
