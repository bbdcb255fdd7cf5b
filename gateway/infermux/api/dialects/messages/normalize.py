"""Normalizing a Messages body: the blocks of Anthropic's hosted tools, and of unknown types."""

from typing import Any

from infermux.api.dialects import Json
from infermux.api.dialects.messages import web_search, wire
from infermux.api.dialects.normalize import (
    as_text,
    is_valid,
    left_out_note,
    readable_fields,
    strip_opaque,
    type_of,
)
from infermux.core.history import latest_turn_start
from infermux.core.record import Record


def normalize(raw: Json, record: Record) -> Json:
    """Return the fields to replace in the body."""
    found: Json = {}
    if isinstance(system := raw.get("system"), list):
        found["system"] = [
            b if type_of(b) and is_valid(wire.TextBlock, b) else _text(left_out_note(b, record))
            for b in system
        ]
    if isinstance(choice := raw.get("tool_choice"), str):
        found["tool_choice"] = {"type": "any" if choice == "required" else choice}
    if isinstance(turns := raw.get("messages"), list) and all(isinstance(t, dict) for t in turns):
        latest = history_length(turns)
        found["messages"] = [
            _turn(turn, record if at < latest else None) for at, turn in enumerate(turns)
        ]
    return found


def history_length(turns: list[Json]) -> int:
    """Count the body's messages that come before the user's latest turn."""
    if turns and turns[-1].get("role") == "assistant" and set(_block_types(turns[-1])) <= {"text"}:
        turns = turns[:-1]  # A prefill, which is the start of the reply.
    roles = [role for turn in turns for role in _roles(turn)]
    return len(turns) - (len(roles) - latest_turn_start(roles))


def _block_types(turn: Json) -> list[str]:
    content = turn.get("content")
    return list(map(type_of, content)) if isinstance(content, list) else ["text"]


def _roles(turn: Json) -> list[str]:
    """Return the roles that a turn decodes to. A user's turn may also hold tool results."""
    is_result = [kind.endswith("tool_result") for kind in _block_types(turn)]
    if turn.get("role") == "user" and any(is_result):
        return ["tool"] if all(is_result) else ["tool", "user"]
    return [str(turn.get("role"))]


def _turn(turn: Json, record: Record | None) -> Json:
    if not isinstance(blocks := turn.get("content"), list):
        return turn
    return turn | {"content": [_block(block, record) for block in blocks]}


def _block(block: Any, record: Record | None) -> Any:
    kind = type_of(block)
    if record and kind.endswith("tool_use"):
        name = as_text(block.get("name") or kind)
        return block | {"type": "tool_use", "id": as_text(block.get("id", "")), "name": name}
    if record and kind.endswith("tool_result"):
        content = block.get("content")
        if kind == "web_search_tool_result" and (text := web_search.result_text(content)):
            content = [_text(text)]
        elif kind not in ("tool_result", "mcp_tool_result"):
            content = strip_opaque(content)
        items = content if isinstance(content, list) else [] if content is None else [content]
        return {
            "type": "tool_result",
            "tool_use_id": as_text(block.get("tool_use_id", "")),
            "is_error": block.get("is_error") is True,
            "content": [_content(item, record) for item in items],
        }
    if kind in ("thinking", "redacted_thinking") and is_valid(wire.Block, block):
        return block
    return _content(block, record)


def _content(block: Any, record: Record | None) -> Any:
    if is_valid(wire.Content, block):
        return block
    kind = type_of(block)
    if kind == "compaction" and isinstance(summary := block.get("content"), str):
        return _text(f"A summary of the conversation so far:\n{summary}")
    if kind.endswith("_result") or isinstance(block, str):
        return _text(as_text(readable_fields(block) if kind else block))
    return _text(left_out_note(block, record)) if record else block


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
