"""Events to Ollama's replies, and to its streams of JSON lines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import UNSET

from infermux.api.dialects.chat.wire import TokenLogprob
from infermux.api.dialects.encoding import BaseWriter, arguments_object, join_reasoning, join_text
from infermux.api.dialects.ollama import wire
from infermux.api.dialects.ollama.context import encode_context
from infermux.core.errors import InfermuxError
from infermux.core.events import Event, Finish, Logprob, ReasoningDelta, TextDelta, ToolCall
from infermux.core.record import Record
from infermux.core.request import Message, Text

NDJSON = "application/x-ndjson"


def error_body(error: InfermuxError) -> bytes:
    return msgspec.json.encode({"error": error.message})


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def nanoseconds(seconds: float) -> int:
    """Convert a duration. The result is at least 1, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


class LineWriter(BaseWriter, ABC):
    def __init__(self, record: Record, model: str | None) -> None:
        self._record, self._requested_model = record, model

    @abstractmethod
    def _fill(self, line: wire.Line, events: Sequence[Event]) -> None:
        """Put the events' text, reasoning and tool calls in this route's fields of the line."""

    def whole(self, events: Sequence[Event]) -> bytes:
        line = self._blank_line()
        line.logprobs = [_logprob(item) for item in join_text(events).logprobs] or None
        if events and isinstance(last := events[-1], Finish):
            self._finish(line, last)
        self._fill(line, events)
        return json_line(line)

    def event(self, event: Event) -> bytes:
        shown = isinstance(event, TextDelta | ReasoningDelta | ToolCall | Finish)
        return self.whole([event]) if shown else b""

    def keep_alive(self) -> bytes:
        return self.whole([])

    def error(self, error: InfermuxError) -> bytes:
        return error_body(error) + b"\n"

    def empty_reply(self, reason: str) -> bytes:
        """Encode the reply to a request that only loads or unloads a model."""
        line = self._blank_line()
        self._fill(line, ())
        line.done, line.done_reason = True, reason
        return json_line(line)

    def _blank_line(self) -> wire.Line:
        now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        return wire.Line(self._requested_model or self._record.model, now, False)

    def _finish(self, line: wire.Line, finish: Finish) -> None:
        record, now = self._record, time.monotonic()
        leased, first = record.leased or record.arrived, record.first_token or now
        line.done, line.done_reason = True, "length" if finish.reason == "length" else "stop"
        line.total_duration = nanoseconds(now - record.arrived)
        line.load_duration = nanoseconds(record.load_seconds)
        line.prompt_eval_count, line.eval_count = finish.usage.prompt, finish.usage.completion
        line.prompt_eval_duration = nanoseconds(first - leased)
        line.eval_duration = nanoseconds(now - first)


class ChatWriter(LineWriter):
    _num_calls = 0

    def _fill(self, line: wire.Line, events: Sequence[Event]) -> None:
        text, thinking = join_text(events).text, join_reasoning(events)
        calls = (event for event in events if isinstance(event, ToolCall))
        made = [
            wire.Call(wire.Function(call.name, arguments_object(call), index), call.id)
            for index, call in enumerate(calls, self._num_calls)
        ]
        self._num_calls += len(made)
        line.message = wire.Message("assistant", text, thinking or UNSET, tool_calls=made or UNSET)


class GenerateWriter(LineWriter):
    def __init__(self, record: Record, model: str | None) -> None:
        super().__init__(record, model)
        # The messages before the reply, for `context`. Empty if the prompt was raw.
        self.history: tuple[Message, ...] = ()
        self._texts: list[str] = []

    def _fill(self, line: wire.Line, events: Sequence[Event]) -> None:
        line.response, line.thinking = join_text(events).text, join_reasoning(events) or None
        self._texts.append(line.response)
        if line.done and self.history:
            reply = Message("assistant", (Text("".join(self._texts)),))
            line.context = encode_context((*self.history, reply))


def _logprob(item: Logprob) -> TokenLogprob:
    text, top = item.token.decode(errors="replace"), [_logprob(one) for one in item.top]
    return TokenLogprob(text, item.logprob, list(item.token), top or UNSET)
