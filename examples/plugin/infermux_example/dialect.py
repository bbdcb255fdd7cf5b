"""A dialect: one question, and its reply as lines of JSON. It works with every engine."""

from collections.abc import Sequence
from typing import Any

import msgspec

from infermux import sdk


class AskBody(msgspec.Struct):
    question: str
    model: str = ""
    stream: bool = False


def line(**fields: object) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


def error_body(error: sdk.InfermuxError) -> bytes:
    return line(problem=error.message)


class LineWriter(sdk.Writer):
    def __init__(self, record: sdk.Record) -> None:
        self._record = record

    def whole(self, events: Sequence[sdk.Event]) -> bytes:
        return line(text="".join(e.text for e in events if isinstance(e, sdk.TextDelta)))

    def begin(self) -> bytes:
        return line(model=self._record.model)

    def event(self, event: sdk.Event) -> bytes:
        return line(text=event.text) if isinstance(event, sdk.TextDelta) else b""

    def keep_alive(self) -> bytes:
        return line()

    def end(self) -> bytes:
        return line(tokens=self._record.usage.completion)

    def error(self, error: sdk.InfermuxError) -> bytes:
        return error_body(error)


def decode(raw: dict[str, Any], limits: sdk.Limits, record: sdk.Record) -> sdk.GenerateCall:
    body = sdk.parse_body(raw, AskBody)
    message = sdk.Message("user", (sdk.Text(body.question),))
    request = sdk.Request(model=body.model, messages=(message,))
    return sdk.GenerateCall((request,), n=1, stream=body.stream, writer=LineWriter(record))


ASK = sdk.Endpoint(
    name="ask",
    path="/lines/ask",
    summary="Answer one question.",
    decode=decode,
    stream_type="application/x-ndjson",
    body=AskBody,
)
LINES = sdk.Dialect(name="lines", endpoints=(ASK,), error_body=error_body)
