"""Events to the Responses API's items, and the events of their lives."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from infermux.api.dialects.responses.compaction import sealed
from infermux.api.dialects.responses.toolbox import Toolbox
from infermux.api.dialects.sse import named_event
from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import Event, Finish, Logprob, ReasoningDelta, TextDelta, ToolCall
from infermux.core.record import Record

Json = dict[str, Any]
_DONE = b"data: [DONE]\n\n"
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of item with text: the start of its id, its part's type, and its other fields.
_TEXTS: dict[str, tuple[str, str, Json]] = {
    "message": ("msg", "output_text", {"role": "assistant"}),
    "reasoning": ("rs", "reasoning_text", {"summary": []}),
}


class _FreeText(msgspec.Struct):
    input: str


class ResponsesWriter:
    """`echo` is what a response repeats of its request, and `keep` gets the whole response."""

    def __init__(
        self, record: Record, toolbox: Toolbox, echo: Json, keep: Callable[[Json], None]
    ) -> None:
        self._record, self._toolbox, self._echo, self._keep = record, toolbox, echo, keep
        self._id, self._created = f"resp_{record.id}", int(time.time())
        self._numbers = itertools.count()
        self._output: list[Json] = []
        # The item that is being written, and its text so far.
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._incomplete: str | None = None

    def whole(self, events: Sequence[Event]) -> bytes:
        for event in events:
            self.event(event)
        return msgspec.json.encode(self._finished())

    def begin(self) -> bytes:
        return self._send("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self._send("in_progress", response=self._response("in_progress"))

    def event(self, event: Event) -> bytes:
        match event:
            case TextDelta(text, logprobs) if text or logprobs:
                return self._text("message", text, [_logprob(item) for item in logprobs])
            case ReasoningDelta(text) if text:
                return self._text("reasoning", text, [])
            case ToolCall():
                return self._close() + self._call(event)
            case Finish(reason):
                self._incomplete = _INCOMPLETE.get(reason)
                return self._close()
        return b""

    def end(self) -> bytes:
        response = self._finished()
        return self._send(response["status"], response=response) + _DONE

    def error(self, error: InfermuxError) -> bytes:
        failure = {"error": {"code": error.code, "message": error.message}}
        return self._send("failed", response=self._response("failed") | failure) + _DONE

    def _text(self, kind: str, text: str, logprobs: list[Json]) -> bytes:
        prefix, part, fields = _TEXTS[kind]
        opened = b""
        if self._open is None or self._open["type"] != kind:
            opened = self._close()
            self._open = self._item(prefix, kind) | fields | {"content": []}
            opened += self._added(self._open)
            opened += self._about("content_part.added", part=_part(part, "", []))
        self._pieces.append(text)
        self._logprobs += logprobs
        return opened + self._about(f"{part}.delta", delta=text, logprobs=logprobs)

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        text, kind = "".join(self._pieces), _TEXTS[self._open["type"]][1]
        part = _part(kind, text, self._logprobs)
        sent = self._about(f"{kind}.done", text=text, logprobs=self._logprobs)
        sent += self._about("content_part.done", part=part)
        item, self._open, self._pieces, self._logprobs = self._open, None, [], []
        return sent + self._done(item | {"content": [part]})

    def _call(self, call: ToolCall) -> bytes:
        origin = self._toolbox.origin(call.name)
        if origin.searches:
            item = self._item("tsc", "tool_search_call") | {
                "call_id": call.id,
                "execution": "client",
            }
            item["arguments"] = _object(call.arguments)
            return self._added(item) + self._done(item)
        prefix, kind, field, text = "fc", "function_call", "arguments", call.arguments
        if origin.custom:
            prefix, kind, field, text = "ctc", "custom_tool_call", "input", _free_text(text)
        item = self._item(prefix, kind) | {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        where = {"item_id": item["id"], "output_index": len(self._output)}
        sent = self._added(item | {field: ""})
        sent += self._send(f"{kind}_{field}.delta", **where, delta=text)
        sent += self._send(f"{kind}_{field}.done", **where, name=origin.name, **{field: text})
        return sent + self._done(item | {field: text})

    def _item(self, prefix: str, kind: str) -> Json:
        name = f"{prefix}_{self._record.id}{len(self._output):04x}"
        return {"type": kind, "id": name, "status": "in_progress"}

    def _added(self, item: Json) -> bytes:
        return self._send("output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        self._output.append(item | {"status": "incomplete" if self._incomplete else "completed"})
        index = len(self._output) - 1
        return self._send("output_item.done", output_index=index, item=self._output[index])

    def _about(self, kind: str, **fields: Any) -> bytes:
        assert self._open
        where = {"item_id": self._open["id"], "output_index": len(self._output), "content_index": 0}
        return self._send(kind, **where, **fields)

    def _send(self, kind: str, **fields: Any) -> bytes:
        return named_event(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        )

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._record.model,
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at")),
            **self._echo,
        }

    def _finished(self) -> Json:
        self._keep(response := self._ended())
        return response

    def _ended(self) -> Json:
        usage, cut = self._record.usage, self._incomplete
        return self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": cut and {"reason": cut},
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }


class CompactionWriter(ResponsesWriter):
    """Its one item holds the reply."""

    # For /compact, whose answer is no response: the items that go before that one.
    kept: list[Json] | None = None

    def whole(self, events: Sequence[Event]) -> bytes:
        response = super().whole(events)
        if self.kept is None:
            return response
        ended = self._ended()
        own = {key: ended[key] for key in ("id", "created_at", "usage")}
        output = [*self.kept, *self._output]
        return msgspec.json.encode(own | {"object": "response.compaction", "output": output})

    def event(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            self._pieces.append(event.text)
        if not isinstance(event, Finish):
            return b""
        if event.reason in _INCOMPLETE or not (summary := "".join(self._pieces).strip()):
            raise InvalidRequest(
                "The model did not finish a summary.",
                "Leave it more room in the window, and in `max_output_tokens`.",
            )
        item = self._item("cmp", "compaction") | {"encrypted_content": sealed(summary)}
        return self._added(item) + self._done(item)


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    more = {"annotations": [], "logprobs": logprobs} if kind == "output_text" else {}
    return {"type": kind, "text": text} | more


def _logprob(item: Logprob, *, is_rival: bool = False) -> Json:
    token = item.token.decode(errors="backslashreplace")
    rivals = (
        {} if is_rival else {"top_logprobs": [_logprob(one, is_rival=True) for one in item.top]}
    )
    return {"token": token, "logprob": item.logprob, "bytes": list(item.token)} | rivals


def _object(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        return {"arguments": arguments}


def _free_text(arguments: str) -> str:
    try:
        return msgspec.json.decode(arguments, type=_FreeText).input
    except (ValueError, RecursionError):
        return arguments
