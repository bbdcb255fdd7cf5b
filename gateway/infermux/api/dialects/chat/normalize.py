"""Normalizing a chat body: other clients' spellings, and history of unknown types."""

import contextlib
from typing import Any

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.chat import wire
from infermux.api.dialects.normalize import (
    as_text,
    is_valid,
    part_as_text,
    readable_fields,
    type_of,
)
from infermux.core.history import latest_turn_start
from infermux.core.record import Record

_ROLES = {"function": "tool", "model": "assistant", "ai": "assistant", "human": "user"}


def normalize(raw: Json, record: Record) -> Json:
    """Return the fields to replace in the body."""
    found: Json = {}
    if isinstance(choice := raw.get("tool_choice"), dict) and choice.keys() == {"type"}:
        choice = choice["type"]
    if isinstance(choice, str):
        found["tool_choice"] = "required" if choice.lower() == "any" else choice.lower()
    if isinstance(schema := raw.get("guided_json"), str):
        with contextlib.suppress(ValueError, RecursionError):
            found["guided_json"] = msgspec.json.decode(schema)
    if isinstance(given := raw.get("messages"), list) and all(isinstance(m, dict) for m in given):
        roles = [_ROLES.get(role := str(m.get("role")).lower(), role) for m in given]
        has_prefill = raw.get("continue_final_message") and roles[-1:] == ["assistant"]
        latest = latest_turn_start(roles[:-1] if has_prefill else roles)
        found["messages"] = [
            _message(message | {"role": roles[at]}, record if at < latest else None)
            for at, message in enumerate(given)
        ]
    return found


def _message(message: Json, record: Record | None) -> Json:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    # A tool may return rows of data with a `type` of their own. A note would drop their ids.
    is_rows = (
        message["role"] == "tool"
        and any(isinstance(part, dict) and "id" in part for part in parts)
        and not any(is_valid(wire.ContentPart, part) for part in parts)
    )
    if not is_rows and any(isinstance(part, str) or type_of(part) for part in parts):
        message["content"] = [_part(part, record) for part in parts]
    elif type_of(content) in ("text", "image_url", "file"):
        message["content"] = [_part(content, record)]
    elif record and content is not None:
        message["content"] = as_text(content) if content or message["role"] == "tool" else ""
    for name in ("reasoning", "reasoning_content", "refusal", "name", "tool_call_id"):
        if message.get(name) is not None:
            message[name] = as_text(message[name])
    if (calls := message.get("tool_calls")) is not None:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if (call := message.get("function_call")) is not None:
        message["function_call"] = _call({"function": call})["function"]
    return message


def _part(part: Any, record: Record | None) -> Any:
    if is_valid(wire.ContentPart, part):
        return part
    return part_as_text(part, "text", ("input_text", "output_text"), record)


def _call(call: Any) -> Json:
    """Rewrite any tool call as a function call. Other types nest their fields under their name."""
    call = call if isinstance(call, dict) else {"arguments": call}
    inner = call.get("function") or call.get(type_of(call))
    inner = inner if isinstance(inner, dict) else call
    arguments = inner["arguments"] if "arguments" in inner else readable_fields(inner, "name")
    name = as_text(inner.get("name") or type_of(call) or "tool")
    function = {"name": name, "arguments": as_text(arguments or {})}
    return {"id": as_text(call["id"]) if call.get("id") else None, "function": function}
