"""Events to Anthropic's replies and streams."""

import time
from collections.abc import Sequence

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.encoding import arguments_object
from infermux.api.dialects.messages import web_search
from infermux.api.dialects.sse import named_event
from infermux.core.errors import InfermuxError
from infermux.core.events import (
    Event,
    Finish,
    ReasoningDelta,
    SearchBegan,
    SearchEnded,
    TextDelta,
    ToolCall,
)
from infermux.core.record import Record
from infermux.core.web_search import SearchResult

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
# Claude Code counts pings as progress for only ten minutes.
_PING_SECONDS = 240


def _error(error: InfermuxError) -> Json:
    default = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, default)
    return {"type": "error", "error": {"type": kind, "code": error.code, "message": error.message}}


def error_body(error: InfermuxError) -> bytes:
    return msgspec.json.encode(_error(error))


class MessagesWriter:
    def __init__(self, record: Record, thinking: bool) -> None:
        self._record = record
        self._thinking = thinking
        self._open_type: str | None = None
        self._num_blocks = 0
        self._finish = Finish("stop")
        self._last_event_at = record.arrived
        # No other block may come between a search and its result.
        self._is_searching = False
        self._num_searches = 0
        self._results: list[SearchResult] = []
        # The open block's text, which is kept only while there are results that it could cite.
        self._citing_text: list[str] = []

    def whole(self, events: Sequence[Event]) -> bytes:
        # Each content block, with the pieces of its text.
        runs: list[tuple[Json, list[str]]] = []
        for event in events:
            if isinstance(event, Finish):
                self._finish = event
            elif isinstance(event, ToolCall):
                runs.append((_tool_use(event, arguments_object(event)), []))
            elif isinstance(event, SearchBegan):
                runs.append((web_search.use_block(event, {"query": event.query}), []))
            elif isinstance(event, SearchEnded):
                runs.append((self._search_result(event), []))
            elif isinstance(event, TextDelta | ReasoningDelta) and event.text:
                kind = "text" if isinstance(event, TextDelta) else "thinking"
                if not runs or runs[-1][0]["type"] != kind:
                    runs.append((_empty_block(kind), []))
                runs[-1][1].append(event.text)
        content = [b | {b["type"]: "".join(texts)} if texts else b for b, texts in runs]
        for block in content:
            if cited := web_search.citations(block.get("text", ""), self._results):
                block["citations"] = cited
        return msgspec.json.encode(self._message(content) | self._stop_fields())

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message([])})

    def event(self, event: Event) -> bytes:
        self._last_event_at = time.monotonic()
        self._is_searching = isinstance(event, SearchBegan)
        match event:
            case TextDelta(text) if text:
                return self._text("text", text)
            case ReasoningDelta(text):
                return self._text("thinking", text)
            case ToolCall():
                return self._call(_tool_use(event, {}), arguments_object(event))
            case SearchBegan():
                return self._call(web_search.use_block(event, {}), {"query": event.query})
            case SearchEnded():
                return self._begin_block(self._search_result(event)) + self._end_block()
            case Finish():
                self._finish = event
        return b""

    def keep_alive(self) -> bytes:
        """Send a ping, or an empty thinking delta if thinking is due or the pings have run out."""
        if self._is_searching:
            return named_event({"type": "ping"})
        overdue = time.monotonic() - self._last_event_at > _PING_SECONDS
        if overdue or self._open_type == "thinking" or (self._thinking and not self._open_type):
            return self._text("thinking", "")
        return named_event({"type": "ping"})

    def end(self) -> bytes:
        last = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        return self._end_block() + named_event(last) + named_event({"type": "message_stop"})

    def error(self, error: InfermuxError) -> bytes:
        return named_event(_error(error))

    def _call(self, block: Json, arguments: Json) -> bytes:
        opened, text = self._begin_block(block), msgspec.json.encode(arguments).decode()
        delta = self._delta({"type": "input_json_delta", "partial_json": text})
        return opened + delta + self._end_block()

    def _search_result(self, search: SearchEnded) -> Json:
        self._num_searches += search.fault is None
        self._results += search.results
        return web_search.result_block(search)

    def _text(self, kind: str, text: str) -> bytes:
        opened = b"" if self._open_type == kind else self._begin_block(_empty_block(kind))
        if self._results and kind == "text":
            self._citing_text.append(text)
        return opened + self._delta({"type": f"{kind}_delta", kind: text})

    def _begin_block(self, block: Json) -> bytes:
        closed, index = self._end_block(), self._num_blocks
        self._open_type, self._num_blocks = block["type"], index + 1
        start = {"type": "content_block_start", "index": index, "content_block": block}
        return closed + named_event(start)

    def _delta(self, delta: Json) -> bytes:
        index = self._num_blocks - 1
        return named_event({"type": "content_block_delta", "index": index, "delta": delta})

    def _end_block(self) -> bytes:
        was_open, self._open_type = self._open_type, None
        stop = {"type": "content_block_stop", "index": self._num_blocks - 1}
        cited = web_search.citations("".join(self._citing_text), self._results)
        self._citing_text.clear()
        deltas = (self._delta({"type": "citations_delta", "citation": one}) for one in cited)
        return b"".join(deltas) + named_event(stop) if was_open else b""

    def _message(self, content: list[Json]) -> Json:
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

    def _stop_fields(self) -> Json:
        stop = self._finish.stop_string
        reason = _STOP_REASONS.get(self._finish.reason, "stop_sequence" if stop else "end_turn")
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self._record.usage
        counts: Json = {
            "input_tokens": max(usage.prompt - usage.cached, 0),
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }
        if usage.reasoning:
            counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning}
        if self._num_searches:
            searches = {"web_search_requests": self._num_searches, "web_fetch_requests": 0}
            counts["server_tool_use"] = searches
        return counts


def _empty_block(kind: str) -> Json:
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
