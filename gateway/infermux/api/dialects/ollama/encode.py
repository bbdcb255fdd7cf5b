"""Events to Ollama's replies, and to its streams of JSON lines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import UNSET

from infermux.api.dialects.ollama import wire
from infermux.api.dialects.ollama.context import packed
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
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


class LineWriter(ABC):
    def __init__(self, record: Record, asked: str | None) -> None:
        self._record, self._asked = record, asked

    @abstractmethod
    def _fill(
        self, line: wire.Line, text: str, thinking: str, calls: Sequence[ToolCall]
    ) -> None: ...

    def whole(self, events: Sequence[Event]) -> bytes:
        return self._line(events)

    def begin(self) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        shown = isinstance(event, TextDelta | ReasoningDelta | ToolCall | Finish)
        return self._line([event]) if shown else b""

    def keep_alive(self) -> bytes:
        return self._line([])

    def end(self) -> bytes:
        return b""

    def error(self, error: InfermuxError) -> bytes:
        return error_body(error) + b"\n"

    def only(self, reason: str) -> bytes:
        """The reply to a request that generated nothing."""
        line = self._blank()
        self._fill(line, "", "", ())
        line.done, line.done_reason = True, reason
        return json_line(line)

    def _blank(self) -> wire.Line:
        now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        return wire.Line(self._asked or self._record.model, now, False)

    def _line(self, events: Sequence[Event]) -> bytes:
        line, texts = self._blank(), [event for event in events if isinstance(event, TextDelta)]
        line.logprobs = [_logprob(item) for delta in texts for item in delta.logprobs] or None
        if events and isinstance(last := events[-1], Finish):
            self._finish(line, last)
        self._fill(
            line,
            "".join(delta.text for delta in texts),
            "".join(event.text for event in events if isinstance(event, ReasoningDelta)),
            [event for event in events if isinstance(event, ToolCall)],
        )
        return json_line(line)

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
    _calls = 0

    def _fill(self, line: wire.Line, text: str, thinking: str, calls: Sequence[ToolCall]) -> None:
        made = [
            wire.Call(wire.Function(call.name, _arguments(call.arguments), index), call.id)
            for index, call in enumerate(calls, self._calls)
        ]
        self._calls += len(made)
        line.message = wire.Message("assistant", text, thinking or UNSET, tool_calls=made or UNSET)


class GenerateWriter(LineWriter):
    def __init__(self, record: Record, asked: str | None) -> None:
        super().__init__(record, asked)
        # What the reply follows, unless its prompt was raw.
        self.history: tuple[Message, ...] = ()
        self._said: list[str] = []

    def _fill(self, line: wire.Line, text: str, thinking: str, calls: Sequence[ToolCall]) -> None:
        line.response, line.thinking = text, thinking or None
        self._said.append(text)
        if line.done and self.history:
            reply = Message("assistant", (Text("".join(self._said)),))
            line.context = packed((*self.history, reply))


def _arguments(text: str) -> dict[str, Any]:
    """Clients take only an object, so anything else goes inside one."""
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": text}


def _logprob(item: Logprob) -> wire.TokenLogprob:
    spelt, rivals = item.token.decode(errors="replace"), [_logprob(one) for one in item.top]
    return wire.TokenLogprob(spelt, item.logprob, list(item.token), rivals or UNSET)
