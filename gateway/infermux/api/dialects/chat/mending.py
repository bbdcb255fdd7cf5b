"""Other clients' spellings of a chat, and whatever in its history has no shape that we know."""

import contextlib
from typing import Any

import msgspec

from infermux.api.dialects.chat import wire
from infermux.api.dialects.history import Json, as_text, is_a, note, payload, type_of
from infermux.core.record import Record

_ROLES = {"function": "tool", "model": "assistant", "ai": "assistant", "human": "user"}
_CHOICES = {"any": "required"}


def mended(raw: Json, record: Record) -> Json:
    found: Json = {}
    if isinstance(choice := raw.get("tool_choice"), dict) and choice.keys() == {"type"}:
        choice = choice["type"]
    if isinstance(choice, str):
        found["tool_choice"] = _CHOICES.get(choice.lower(), choice.lower())
    if isinstance(schema := raw.get("guided_json"), str):
        with contextlib.suppress(ValueError, RecursionError):
            found["guided_json"] = msgspec.json.decode(schema)
    if isinstance(given := raw.get("messages"), list) and all(isinstance(m, dict) for m in given):
        roles = [_ROLES.get(role := str(m.get("role")).lower(), role) for m in given]
        # What a user has just attached is a demand, and is refused if it cannot be read.
        latest = len(given) - 1 if roles[-1:] == ["user"] and roles[-2:-1] != ["tool"] else None
        found["messages"] = [
            _message(message | {"role": role}, None if at == latest else record)
            for at, (message, role) in enumerate(zip(given, roles, strict=True))
        ]
    return found


def _message(message: Json, record: Record | None) -> Json:
    content = message.get("content")
    listed = content if isinstance(content, list) else []
    # A tool's rows may have a `type` of their own, and their ids matter.
    rows = message["role"] == "tool" and any(isinstance(p, dict) and "id" in p for p in listed)
    rows = rows and not any(is_a(wire.ContentPart, part) for part in listed)
    if not rows and any(isinstance(p, str) or type_of(p) for p in listed):
        message["content"] = [_part(part, record) for part in listed]
    elif type_of(content) in ("text", "image_url", "file"):
        message["content"] = [_part(content, record)]
    elif content and record:
        message["content"] = as_text(content)
    elif record and content is not None:
        message["content"] = as_text(content) if message["role"] == "tool" else ""
    for name in ("reasoning", "reasoning_content", "refusal", "name", "tool_call_id"):
        if message.get(name) is not None:
            message[name] = as_text(message[name])
    if (calls := message.get("tool_calls")) is not None:
        message["tool_calls"] = [
            _call(one) for one in (calls if isinstance(calls, list) else [calls])
        ]
    if (call := message.get("function_call")) is not None:
        message["function_call"] = _call({"function": call})["function"]
    return message


def _part(part: Any, record: Record | None) -> Any:
    if is_a(wire.ContentPart, part):
        return part
    text = part if isinstance(part, str) else None
    if type_of(part) in ("input_text", "output_text") and isinstance(part.get("text"), str):
        text = part["text"]
    if text is None and record:
        text = note(part, record)
    return part if text is None else {"type": "text", "text": text}


def _call(call: Any) -> Json:
    """A custom tool's call, and any kind yet to come, has its fields under its type's name."""
    call = call if isinstance(call, dict) else {"arguments": call}
    inner = call.get("function") or call.get(type_of(call))
    inner = inner if isinstance(inner, dict) else call
    arguments = inner["arguments"] if "arguments" in inner else payload(inner, "name")
    name = as_text(inner.get("name") or type_of(call) or "tool")
    function = {"name": name, "arguments": as_text(arguments or {})}
    return {"id": as_text(call["id"]) if call.get("id") else None, "function": function}
