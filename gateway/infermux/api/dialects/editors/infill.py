"""/infill, as llama-server has it."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from infermux.api.dialects.chat.encode import error_event
from infermux.api.dialects.chat.wire import Stops
from infermux.api.dialects.decoding import output_cap, sampling_of, stop_strings, turned_off
from infermux.api.dialects.encoding import BaseWriter, join_text
from infermux.core.dialect import GenerateCall, parse_body
from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import Event, Finish, TextDelta
from infermux.core.limits import Limits
from infermux.core.record import Record
from infermux.core.request import Infill, JsonFormat, Request, Sampling

# Editors send these to end a suggestion early. A full suggestion is still of use to them.
_HINTS = ("n_indent", "t_max_predict_ms")
_UNSUPPORTED = ("grammar", "n_probs", "logit_bias", "lora", "ignore_eos")


class File(Struct):
    text: str
    filename: str = "file"


class InfillBody(Sampling, frozen=True, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[File] | None = None
    # The start of the middle, which the user has already typed.
    prompt: str | None = None
    model: str | None = None
    n_predict: int | None = None
    max_tokens: int | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    stop: Stops | None = None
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


class InfillReply(Struct, omit_defaults=True):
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
    for name in filter(raw.get, _UNSUPPORTED):
        raise InvalidRequest(f"`{name}` is not supported here.", "Leave it out.", param=name)
    for name in filter(raw.get, _HINTS):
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
        # An editor asks for 0 tokens to warm the prompt cache. One is generated, and hidden.
        max_tokens=1 if cap == 0 else output_cap(cap),
        turned_off=turned_off(cap, body.stop, body.seed),
        stop=stop_strings(body.stop),
        response_format=JsonFormat(body.json_schema) if body.json_schema else None,
    )
    return GenerateCall((request,), 1, bool(body.stream), _Writer(record, silent=cap == 0))


class _Writer(BaseWriter):
    def __init__(self, record: Record, *, silent: bool) -> None:
        self._record, self._silent = record, silent

    def whole(self, events: Sequence[Event]) -> bytes:
        reply = InfillReply("" if self._silent else join_text(events).text, stop=False)
        if isinstance(last := events[-1], Finish):
            self._finish(reply, last)
        return msgspec.json.encode(reply)

    def event(self, event: Event) -> bytes:
        is_sent = isinstance(event, TextDelta | Finish)
        return b"data: %b\n\n" % self.whole([event]) if is_sent else b""

    def error(self, error: InfermuxError) -> bytes:
        return error_event(error)

    def _finish(self, reply: InfillReply, finish: Finish) -> None:
        record, usage, now = self._record, finish.usage, time.monotonic()
        first = record.first_token or now
        prefilled = usage.prompt - usage.cached
        prefill, decode = max(first - (record.leased or first), 1e-6), max(now - first, 1e-6)
        ending = "word" if finish.stop_string else "eos"
        reply.stop, reply.model, reply.truncated = True, record.model, False
        reply.stop_type = "limit" if finish.reason == "length" else ending
        reply.stopping_word = finish.stop_string or ""
        reply.tokens_predicted = written = 0 if self._silent else usage.completion
        reply.tokens_evaluated, reply.tokens_cached = usage.prompt, usage.cached
        reply.timings = Timings(
            cache_n=usage.cached,
            prompt_n=prefilled,
            prompt_ms=prefill * 1e3,
            prompt_per_second=prefilled / prefill,
            predicted_n=written,
            predicted_ms=decode * 1e3,
            predicted_per_second=written / decode,
        )
