"""/infill, as llama-server has it."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from infermux.api.dialects.chat.encode import error_body
from infermux.api.dialects.chat.wire import Stop
from infermux.api.dialects.decoding import output_cap, sampling_of, turned_off
from infermux.core.dialect import GenerateCall, parse_body
from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import Event, Finish, TextDelta
from infermux.core.limits import Limits
from infermux.core.record import Record
from infermux.core.request import Infill, JsonFormat, Request, Sampling

# Editors send these to end a suggestion early, and a whole one still serves them.
_HINTS = ("n_indent", "t_max_predict_ms")
_UNSUPPORTED = ("grammar", "n_probs", "logit_bias", "lora", "ignore_eos")


class File(Struct):
    text: str
    filename: str = "file"


class InfillBody(Sampling, frozen=True, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[File] | None = None
    # What has been typed of the middle.
    prompt: str | None = None
    model: str | None = None
    n_predict: int | None = None
    max_tokens: int | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    stop: Annotated[list[Stop], Meta(max_length=64)] | None = None
    json_schema: dict[str, Any] | None = None
    stream: bool | None = None


class Timings(Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float


class Filled(Struct, omit_defaults=True):
    content: str
    stop: bool
    model: str | None = None
    stop_type: str | None = None
    stopping_word: str | None = None
    truncated: bool | None = None
    tokens_predicted: int | None = None
    tokens_evaluated: int | None = None
    tokens_cached: int | None = None
    timings: Timings | None = None


def decode_infill(raw: dict[str, Any], limits: Limits, record: Record) -> GenerateCall:
    body = parse_body(raw, InfillBody)
    for name in (name for name in _UNSUPPORTED if raw.get(name)):
        raise InvalidRequest(f"`{name}` is not supported here.", "Leave it out.", param=name)
    for name in (name for name in _HINTS if raw.get(name)):
        record.leave_out(name)
    cap = body.max_tokens if body.n_predict is None else body.n_predict
    files = tuple((file.filename, file.text) for file in body.input_extra or ())
    request = Request(
        model=body.model or "",
        prompt=body.prompt or "",
        infill=Infill(body.input_prefix, body.input_suffix, files),
        sampling=structs.replace(
            sampling_of(body),
            repetition_penalty=body.repetition_penalty or body.repeat_penalty,
            seed=None if body.seed == -1 else body.seed,
        ),
        # An editor asks for no tokens in order to have the prompt cached.
        max_tokens=1 if cap == 0 else output_cap(cap),
        turned_off=turned_off(cap, body.stop, body.seed),
        stop=tuple(filter(None, body.stop or ())),
        response_format=JsonFormat(body.json_schema) if body.json_schema else None,
    )
    return GenerateCall((request,), 1, bool(body.stream), _Writer(record, silent=cap == 0))


class _Writer:
    def __init__(self, record: Record, *, silent: bool) -> None:
        self._record, self._silent = record, silent

    def whole(self, events: Sequence[Event]) -> bytes:
        texts = (e.text for e in events if isinstance(e, TextDelta) and not self._silent)
        filled = Filled("".join(texts), False)
        if isinstance(last := events[-1], Finish):
            self._finish(filled, last)
        return msgspec.json.encode(filled)

    def begin(self) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        return (
            b"data: %b\n\n" % self.whole([event]) if isinstance(event, TextDelta | Finish) else b""
        )

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        return b""

    def error(self, error: InfermuxError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def _finish(self, filled: Filled, finish: Finish) -> None:
        record, usage, now = self._record, finish.usage, time.monotonic()
        first, fresh = record.first_token or now, usage.prompt - usage.cached
        prefill, decode = max(first - (record.leased or first), 1e-6), max(now - first, 1e-6)
        ending = "word" if finish.stop_string else "eos"
        filled.stop, filled.model, filled.truncated = True, record.model, False
        filled.stop_type = "limit" if finish.reason == "length" else ending
        filled.stopping_word = finish.stop_string or ""
        filled.tokens_predicted = written = 0 if self._silent else usage.completion
        filled.tokens_evaluated, filled.tokens_cached = usage.prompt, usage.cached
        filled.timings = Timings(
            usage.cached,
            fresh,
            prefill * 1e3,
            fresh / prefill,
            written,
            decode * 1e3,
            written / decode,
        )
