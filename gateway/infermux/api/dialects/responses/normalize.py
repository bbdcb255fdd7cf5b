"""Normalizing input items: built-in tools become function calls, and unknown items notes."""

from collections.abc import Iterator
from typing import Any

from infermux.api.dialects import Json
from infermux.api.dialects.normalize import (
    as_text,
    is_valid,
    left_out_note,
    part_as_text,
    readable_fields,
    type_of,
)
from infermux.api.dialects.responses import wire
from infermux.api.dialects.responses.compaction import decode_summary
from infermux.api.dialects.responses.web_search import OUTPUT_FIELD, SearchCall
from infermux.core.history import latest_turn_start
from infermux.core.record import Record

# The fields in which a hosted tool's call carries its own result.
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")


def normalize(items: list[Json], record: Record) -> Json:
    """Return the `input` field, normalized."""
    latest = latest_turn_start(list(map(_role, items)))
    groups = (_item(item, record, is_history=at < latest) for at, item in enumerate(items))
    return {"input": [item for group in groups for item in group]}


def _role(item: Json) -> str:
    if type_of(item) == "additional_tools":
        return "system"
    return str(item.get("role") or ("tool" if type_of(item).endswith("_output") else "assistant"))


def _item(item: Json, record: Record, *, is_history: bool) -> Iterator[Json]:
    kind, call_id = type_of(item), as_text(item.get("call_id") or item.get("id") or "")
    if is_valid(wire.Item, item):
        yield item
    elif kind == "message":
        yield item | {"content": _content(item.get("content"), record if is_history else None)}
    elif kind == "tool_search_output":
        given = item["tools"] if isinstance(item.get("tools"), list) else []
        tools = [tool for tool in given if is_valid(wire.ResponsesTool, tool)]
        yield {"type": "additional_tools", "tools": tools, "described": True}
        yield _result(call_id, f"You can now call these tools: {as_text(tools)}")
    elif kind == "web_search_call" and is_valid(SearchCall, item):
        query = as_text({"query": item["action"].get("query", "")})
        call = {"call_id": call_id, "name": "web_search", "arguments": query}
        yield {"type": "function_call", **call}
        yield _result(call_id, item[OUTPUT_FIELD])
    elif kind.endswith("_output"):
        output = item["output"] if "output" in item else readable_fields(item)
        yield _result(call_id, _content(output, record))
    elif kind.endswith("_call") or kind == "program":
        if (arguments := item.get("arguments")) is None:
            arguments = readable_fields(item, "name", "namespace", "execution", *_RESULT_FIELDS)
        name = as_text(item.get("name") or kind.removesuffix("_call"))
        yield {
            "type": "function_call",
            "call_id": call_id,
            "name": name,
            "arguments": as_text(arguments),
            "namespace": as_text(item["namespace"]) if item.get("namespace") else None,
        }
        if "call_id" not in item and kind not in ("tool_search_call", "function_call"):
            result = readable_fields({key: item[key] for key in _RESULT_FIELDS if key in item})
            output = result or left_out_note({"type": f"{kind}_result"}, record)
            yield _result(call_id, as_text(output))
    elif kind == "compaction" and (summary := decode_summary(item)) is not None:
        text = f"A summary of the conversation so far:\n{summary}"
        yield {"type": "message", "role": "user", "content": text}
    elif kind == "reasoning":
        yield {"type": kind, "content": [{"text": left_out_note(item, record)}]}
    else:
        yield {"type": "message", "role": "user", "content": left_out_note(item, record)}


def _result(call_id: str, output: object) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _content(content: Any, record: Record | None) -> Any:
    if content is None or isinstance(content, str):
        return content
    return [_part(part, record) for part in (content if isinstance(content, list) else [content])]


def _part(part: Any, record: Record | None) -> Any:
    if type_of(part) == "computer_screenshot":
        part = part | {"type": "input_image"}
    if is_valid(wire.Content, part):
        return part
    return part_as_text(part, "input_text", ("text", "summary_text", "reasoning_text"), record)
