"""Events to Anthropic's replies and streams."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from infermux.api.dialects.sse import named_event
from infermux.core.errors import InfermuxError
from infermux.core.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from infermux.core.record import Record

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
# Claude Code counts pings as progress for only ten minutes.
_PING_SECONDS = 240


def _error(error: InfermuxError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "code": error.code, "message": error.message}}


def error_body(error: InfermuxError) -> bytes:
    return msgspec.json.encode(_error(error))


class MessagesWriter:
    def __init__(self, record: Record, thinking: bool) -> None:
        self._record = record
        self._thinking = thinking
        # The kind of block that is open, and how many have been opened.
        self._open: str | None = None
        self._blocks = 0
        self._finish = Finish("stop")
        self._quiet_since = record.arrived

    def whole(self, events: Sequence[Event]) -> bytes:
        runs: list[tuple[dict[str, Any], list[str]]] = []
        for event in events:
            if isinstance(event, Finish):
                self._finish = event
            elif isinstance(event, ToolCall):
                runs.append((_tool_use(event, _input(event)), []))
            elif isinstance(event, TextDelta | ReasoningDelta) and event.text:
                kind = "text" if isinstance(event, TextDelta) else "thinking"
                if not runs or runs[-1][0]["type"] != kind:
                    runs.append((_empty(kind), []))
                runs[-1][1].append(event.text)
        content = [b | {b["type"]: "".join(texts)} if texts else b for b, texts in runs]
        return msgspec.json.encode(self._message(content) | self._ending())

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message([])})

    def event(self, event: Event) -> bytes:
        self._quiet_since = time.monotonic()
        match event:
            case TextDelta(text) if text:
                return self._text("text", text)
            case ReasoningDelta(text):
                return self._text("thinking", text)
            case ToolCall():
                arguments = msgspec.json.encode(_input(event)).decode()
                opened = self._begin_block(_tool_use(event, {}))
                delta = self._delta({"type": "input_json_delta", "partial_json": arguments})
                return opened + delta + self._end_block()
            case Finish():
                self._finish = event
        return b""

    def keep_alive(self) -> bytes:
        """An empty thought, where the client expects thoughts or would otherwise give up."""
        overdue = time.monotonic() - self._quiet_since > _PING_SECONDS
        if overdue or self._open == "thinking" or (self._thinking and not self._open):
            return self._text("thinking", "")
        return named_event({"type": "ping"})

    def end(self) -> bytes:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._end_block() + named_event(last) + named_event({"type": "message_stop"})

    def error(self, error: InfermuxError) -> bytes:
        return named_event(_error(error))

    def _text(self, kind: str, text: str) -> bytes:
        opened = b"" if self._open == kind else self._begin_block(_empty(kind))
        return opened + self._delta({"type": f"{kind}_delta", kind: text})

    def _begin_block(self, block: dict[str, Any]) -> bytes:
        closed, index = self._end_block(), self._blocks
        self._open, self._blocks = block["type"], index + 1
        start = {"type": "content_block_start", "index": index, "content_block": block}
        return closed + named_event(start)

    def _delta(self, delta: dict[str, Any]) -> bytes:
        return named_event(
            {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}
        )

    def _end_block(self) -> bytes:
        was_open, self._open = self._open, None
        stop = {"type": "content_block_stop", "index": self._blocks - 1}
        return named_event(stop) if was_open else b""

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": f"msg_{self._record.id}",
            "type": "message",
            "role": "assistant",
            "model": self._record.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> dict[str, Any]:
        stop = self._finish.stop_string
        reason = _REASONS.get(self._finish.reason, "stop_sequence" if stop else "end_turn")
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> dict[str, Any]:
        usage = self._record.usage
        return {
            "input_tokens": max(usage.prompt - usage.cached, 0),
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        } | (
            {"output_tokens_details": {"thinking_tokens": usage.reasoning}}
            if usage.reasoning
            else {}
        )


def _empty(kind: str) -> dict[str, Any]:
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input(call: ToolCall) -> dict[str, Any]:
    """It must be an object. If a server's is not, the tool will say so, and the model can retry."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": call.arguments}
