"""The blocks that Anthropic's own tools leave in a history, and any of an unknown kind."""

from typing import Any

from infermux.api.dialects.history import Json, as_text, is_a, legible, note, payload, type_of
from infermux.api.dialects.messages import wire
from infermux.core.record import Record


def mended(raw: Json, record: Record) -> Json:
    found: Json = {}
    if isinstance(system := raw.get("system"), list):
        texts = (
            b["text"] if is_a(wire.TextBlock, b) and type_of(b) else note(b, record) for b in system
        )
        found["system"] = list(map(_text, texts))
    if isinstance(choice := raw.get("tool_choice"), str):
        found["tool_choice"] = {"type": "any" if choice == "required" else choice}
    if isinstance(turns := raw.get("messages"), list):
        found["messages"] = [_turn(turn, turn is turns[-1], record) for turn in turns]
    return found


def _turn(turn: Any, is_last: bool, record: Record) -> Any:
    if not (isinstance(turn, dict) and isinstance(blocks := turn.get("content"), list)):
        return turn
    # What a user has just attached is a demand, and is refused if it cannot be read.
    demand = is_last and turn.get("role") == "user" and "tool_result" not in map(type_of, blocks)
    return turn | {"content": [_block(block, None if demand else record) for block in blocks]}


def _block(block: Any, record: Record | None) -> Any:
    kind = type_of(block)
    if record and kind.endswith("tool_use"):
        name = as_text(block.get("name") or kind)
        return block | {"type": "tool_use", "id": as_text(block.get("id", "")), "name": name}
    if record and kind.endswith("tool_result"):
        content = block.get("content")
        if kind not in ("tool_result", "mcp_tool_result"):
            content = legible(content)
        items = content if isinstance(content, list) else [] if content is None else [content]
        return {
            "type": "tool_result",
            "tool_use_id": as_text(block.get("tool_use_id", "")),
            "is_error": block.get("is_error") is True,
            "content": [_content(item, record) for item in items],
        }
    return (
        block
        if kind in ("thinking", "redacted_thinking") and is_a(wire.Block, block)
        else _content(block, record)
    )


def _content(block: Any, record: Record | None) -> Any:
    if is_a(wire.Content, block):
        return block
    kind = type_of(block)
    if kind == "compaction" and isinstance(summary := block.get("content"), str):
        return _text(f"A summary of the conversation so far:\n{summary}")
    if kind.endswith("_result") or isinstance(block, str):
        return _text(as_text(payload(block) if kind else block))
    return _text(note(block, record)) if record else block


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
