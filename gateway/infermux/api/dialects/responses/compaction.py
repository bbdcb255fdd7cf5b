"""Compaction: the model's own summary of a conversation, as an item that stands for it."""

import base64
from typing import Any

from msgspec import structs

from infermux.core.request import Message, Request, Text, ToolChoice

# The item is only encoded, so that it can be read after a restart, and by another gateway.
_MARK = "infermux.v1."
_INSTRUCTION = (
    "This conversation is about to be replaced by your summary of it. Write that summary: what was"
    " asked for, what has been done and learnt, the names of any files, and what remains to do."
)


def summarizing(request: Request) -> Request:
    """The tools stay declared, so that the prompt's start is still cached."""
    messages = (*request.messages, Message("user", (Text(_INSTRUCTION),)))
    return structs.replace(
        request, messages=messages, tool_choice=ToolChoice("none"), response_format=None
    )


def sealed(summary: str) -> str:
    return _MARK + base64.b64encode(summary.encode()).decode()


def summary_in(item: dict[str, Any]) -> str | None:
    """None for another provider's."""
    if not (
        isinstance(content := item.get("encrypted_content"), str) and content.startswith(_MARK)
    ):
        return None
    try:
        return base64.b64decode(content.removeprefix(_MARK)).decode()
    except ValueError:
        return None
