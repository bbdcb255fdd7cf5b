"""Schemas for the tools that clients declare only by type, because Claude was trained on them."""

from infermux.api.dialects import Json

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_PAIR = {"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2}
_EDIT_PROPERTIES = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _INTEGER,
    "view_range": _PAIR,
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_ACTIONS = [
    *("screenshot", "left_click", "right_click", "middle_click", "double_click", "triple_click"),
    *("mouse_move", "left_click_drag", "scroll", "type", "key", "wait", "cursor_position"),
]


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_TOOLS = {
    "bash": (
        "Run a command in a shell that keeps its state between calls, or restart that shell.",
        _object({"command": _TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        "View a file or a folder, create a file, replace text that occurs once, or insert lines.",
        _object({"command": {"enum": _EDIT_COMMANDS}, **_EDIT_PROPERTIES}, "command", "path"),
    ),
    "memory": (
        "Keep notes between conversations, in files under /memories.",
        _object(
            {"command": {"enum": [*_EDIT_COMMANDS, "delete", "rename"]}, **_EDIT_PROPERTIES}
            | dict.fromkeys(("old_path", "new_path"), _TEXT),
            "command",
        ),
    ),
    "computer": (
        "See the screen, and use the mouse and keyboard. Coordinates are pixels from the top left.",
        _object(
            {
                "action": {"enum": _ACTIONS},
                **dict.fromkeys(("coordinate", "start_coordinate"), _PAIR),
                "text": _TEXT,
                "scroll_direction": {"enum": ["up", "down", "left", "right"]},
                **dict.fromkeys(("scroll_amount", "duration"), _INTEGER),
            },
            "action",
        ),
    ),
}


def client_tool(kind: str) -> tuple[str, Json] | None:
    """Return the description and the schema for a type such as "bash_20250124"."""
    return _TOOLS.get(kind.rpartition("_")[0])
