"""The items of hosted and built-in tools as plain calls and results, and unknown ones as notes."""

from collections.abc import Iterator
from typing import Any

from infermux.api.dialects.history import Json, as_text, is_a, note, payload, type_of
from infermux.api.dialects.responses import wire
from infermux.api.dialects.responses.compaction import summary_in
from infermux.core.record import Record

# Where a hosted call has its own result.
_RESULTS = ("output", "outputs", "result", "results", "error")


def mended(items: list[Json], record: Record) -> list[Json]:
    roles = [item.get("role") or "tool" * type_of(item).endswith("_output") for item in items[-2:]]
    # What a user has just attached is a demand, and is refused if it cannot be read.
    latest = items[-1] if roles[-1:] == ["user"] and roles[:-1] != ["tool"] else None
    return [new for item in items for new in _item(item, record, demand=item is latest)]


def _item(item: Json, record: Record, *, demand: bool) -> Iterator[Json]:
    kind, call_id = type_of(item), as_text(item.get("call_id") or item.get("id") or "")
    if is_a(wire.Item, item):
        yield item
    elif kind == "message":
        yield item | {"content": _content(item.get("content"), None if demand else record)}
    elif kind == "tool_search_output":
        listed = item.get("tools")
        tools = (
            [t for t in listed if is_a(wire.ResponsesTool, t)] if isinstance(listed, list) else []
        )
        yield {"type": "additional_tools", "tools": tools, "described": True}
        yield _result(call_id, f"You can now call these tools: {as_text(tools)}")
    elif kind.endswith("_output"):
        output = item["output"] if "output" in item else payload(item)
        yield _result(call_id, _content(output, record))
    elif kind.endswith("_call") or kind == "program":
        if (arguments := item.get("arguments")) is None:
            arguments = payload(item, "name", "namespace", "execution", *_RESULTS)
        name = as_text(item.get("name") or kind.removesuffix("_call"))
        yield {
            "type": "function_call",
            "call_id": call_id,
            "name": name,
            "arguments": as_text(arguments),
            "namespace": as_text(item["namespace"]) if item.get("namespace") else None,
        }
        if "call_id" not in item and kind not in ("tool_search_call", "function_call"):
            said = payload({key: item[key] for key in _RESULTS if key in item})
            yield _result(
                call_id, as_text(said) if said else note({"type": f"{kind}_result"}, record)
            )
    elif kind == "compaction" and (summary := summary_in(item)) is not None:
        text = f"A summary of the conversation so far:\n{summary}"
        yield {"type": "message", "role": "user", "content": text}
    elif kind == "reasoning":
        yield {"type": kind, "content": [{"text": note(item, record)}]}
    else:
        yield {"type": "message", "role": "user", "content": note(item, record)}


def _result(call_id: str, output: object) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _content(content: Any, record: Record | None) -> Any:
    if content is None or isinstance(content, str):
        return content
    return [_part(part, record) for part in (content if isinstance(content, list) else [content])]


def _part(part: Any, record: Record | None) -> Any:
    kind, text = type_of(part), part if isinstance(part, str) else None
    if kind == "computer_screenshot":
        part = part | {"type": "input_image"}
    if is_a(wire.Content, part):
        return part
    if kind in ("text", "summary_text", "reasoning_text") and isinstance(part.get("text"), str):
        text = part["text"]
    if text is None and record:
        text = note(part, record)
    return part if text is None else {"type": "input_text", "text": text}
