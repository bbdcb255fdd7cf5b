"""Events to the Responses API's replies and streams."""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.chat.encode import token_logprob
from infermux.api.dialects.chat.wire import TokenLogprob
from infermux.api.dialects.encoding import arguments_object
from infermux.api.dialects.responses import web_search
from infermux.api.dialects.responses.compaction import encode_summary
from infermux.api.dialects.responses.toolbox import Toolbox
from infermux.api.dialects.sse import DONE, named_event
from infermux.core.errors import InfermuxError, InvalidRequest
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

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of item with text: its id's prefix, its part's type, and its other fields.
_TEXT_ITEMS: dict[str, tuple[str, str, Json]] = {
    "message": ("msg", "output_text", {"role": "assistant"}),
    "reasoning": ("rs", "reasoning_text", {"summary": []}),
}


class _FreeText(msgspec.Struct):
    input: str


class ResponsesWriter:
    """`echo` has the request fields that a response repeats, and `include` is the request's."""

    def __init__(
        self,
        record: Record,
        toolbox: Toolbox,
        echo: Json,
        searches: web_search.RecentSearches,
        include: Sequence[str],
    ) -> None:
        self._record, self._toolbox, self._echo = record, toolbox, echo
        self._searches, self._include = searches, include
        self._results: list[SearchResult] = []
        self._id, self._created = f"resp_{record.id}", int(time.time())
        self._sequence = itertools.count()
        self._output: list[Json] = []
        # The item that is being written, and its text so far.
        self._open_item: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._incomplete: str | None = None

    def whole(self, events: Sequence[Event]) -> bytes:
        for event in events:
            self.event(event)
        return msgspec.json.encode(self.final_response)

    def begin(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def event(self, event: Event) -> bytes:
        match event:
            case TextDelta(text, logprobs) if text or logprobs:
                return self._text("message", text, list(map(token_logprob, logprobs)))
            case ReasoningDelta(text) if text:
                return self._text("reasoning", text, [])
            case ToolCall():
                return self._close_item() + self._call(event)
            case SearchBegan():
                return self._close_item() + self._search_began(event)
            case SearchEnded():
                return self._search_ended(event)
            case Finish(reason):
                self._incomplete = _INCOMPLETE_REASONS.get(reason)
                return self._close_item()
        return b""

    def end(self) -> bytes:
        return self._event(self.final_response["status"], response=self.final_response) + DONE

    def error(self, error: InfermuxError) -> bytes:
        failure = {"error": {"code": error.code, "message": error.message}}
        return self._event("failed", response=self._response("failed") | failure) + DONE

    def _text(self, kind: str, text: str, logprobs: list[TokenLogprob]) -> bytes:
        prefix, part, fields = _TEXT_ITEMS[kind]
        opened = b""
        if self._open_item is None or self._open_item["type"] != kind:
            opened = self._close_item()
            self._open_item = self._new_item(prefix, kind) | fields | {"content": []}
            opened += self._item_added(self._open_item)
            opened += self._part_event("content_part.added", part=_part(part, "", []))
        self._pieces.append(text)
        self._logprobs += logprobs
        return opened + self._part_event(f"{part}.delta", delta=text, logprobs=logprobs)

    def _close_item(self) -> bytes:
        if self._open_item is None:
            return b""
        text, kind = "".join(self._pieces), _TEXT_ITEMS[self._open_item["type"]][1]
        part = _part(kind, text, self._logprobs)
        sent = b""
        if kind == "output_text":
            part["annotations"] = web_search.annotations(text, self._results)
            for index, annotation in enumerate(part["annotations"]):
                added = {"annotation_index": index, "annotation": annotation}
                sent += self._part_event("output_text.annotation.added", **added)
        sent += self._part_event(f"{kind}.done", text=text, logprobs=self._logprobs)
        sent += self._part_event("content_part.done", part=part)
        item, self._open_item, self._pieces, self._logprobs = self._open_item, None, [], []
        return sent + self._item_done(item | {"content": [part]})

    def _call(self, call: ToolCall) -> bytes:
        origin = self._toolbox.origin(call.name)
        if origin.is_search:
            item = self._new_item("tsc", "tool_search_call")
            item |= {"call_id": call.id, "execution": "client", "arguments": arguments_object(call)}
            return self._item_added(item) + self._item_done(item)
        prefix, kind, field, text = "fc", "function_call", "arguments", call.arguments
        if origin.custom:
            prefix, kind, field, text = "ctc", "custom_tool_call", "input", _free_text(text)
        item = self._new_item(prefix, kind) | {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        where = {"item_id": item["id"], "output_index": len(self._output)}
        sent = self._item_added(item | {field: ""})
        sent += self._event(f"{kind}_{field}.delta", **where, delta=text)
        sent += self._event(f"{kind}_{field}.done", **where, name=origin.name, **{field: text})
        return sent + self._item_done(item | {field: text})

    def _search_began(self, search: SearchBegan) -> bytes:
        item = self._new_item("ws", "web_search_call") | {"action": web_search.action(search.query)}
        sent = self._item_added(item) + self._search_event("in_progress", item)
        return sent + self._search_event("searching", item)

    def _search_ended(self, search: SearchEnded) -> bytes:
        item = self._new_item("ws", "web_search_call")
        item |= web_search.outcome_fields(search, self._include)
        self._results += search.results
        self._searches.remember(self._record.caller, item["id"], search)
        if search.fault:
            return self._item_done(item, "failed")
        return self._search_event("completed", item) + self._item_done(item)

    def _search_event(self, state: str, item: Json) -> bytes:
        where = {"item_id": item["id"], "output_index": len(self._output)}
        return self._event(f"web_search_call.{state}", **where)

    def _new_item(self, prefix: str, kind: str) -> Json:
        name = f"{prefix}_{self._record.id}{len(self._output):04x}"
        return {"type": kind, "id": name, "status": "in_progress"}

    def _item_added(self, item: Json) -> bytes:
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _item_done(self, item: Json, status: str = "completed") -> bytes:
        self._output.append(item | {"status": "incomplete" if self._incomplete else status})
        index = len(self._output) - 1
        return self._event("output_item.done", output_index=index, item=self._output[index])

    def _part_event(self, kind: str, **fields: Any) -> bytes:
        assert self._open_item
        where = {"item_id": self._open_item["id"], "output_index": len(self._output)}
        return self._event(kind, **where, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._sequence)
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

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

    @functools.cached_property
    def final_response(self) -> Json:
        """The finished response. Read it only after the last event."""
        usage, reason = self._record.usage, self._incomplete
        return self._response("incomplete" if reason else "completed") | {
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }


class CompactionWriter(ResponsesWriter):
    """Writes the model's summary as a single compaction item."""

    # Set only for /compact, which returns these items and then the summary, not a response.
    kept: list[Json] | None = None

    def whole(self, events: Sequence[Event]) -> bytes:
        response = super().whole(events)
        if self.kept is None:
            return response
        own = {key: self.final_response[key] for key in ("id", "created_at", "usage")}
        output = [*self.kept, *self._output]
        return msgspec.json.encode(own | {"object": "response.compaction", "output": output})

    def event(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            self._pieces.append(event.text)
        if not isinstance(event, Finish):
            return b""
        if event.reason in _INCOMPLETE_REASONS or not (summary := "".join(self._pieces).strip()):
            raise InvalidRequest(
                "The model did not finish a summary.",
                "Leave it more room in the window, and in `max_output_tokens`.",
            )
        item = self._new_item("cmp", "compaction") | {"encrypted_content": encode_summary(summary)}
        return self._item_added(item) + self._item_done(item)


def _part(kind: str, text: str, logprobs: list[TokenLogprob]) -> Json:
    more = {"annotations": [], "logprobs": logprobs} if kind == "output_text" else {}
    return {"type": kind, "text": text} | more


def _free_text(arguments: str) -> str:
    try:
        return msgspec.json.decode(arguments, type=_FreeText).input
    except (ValueError, RecursionError):
        return arguments
