"""Compaction: the model's own summary of a conversation, as an item that stands for it."""

import base64

from msgspec import structs

from infermux.api.dialects import Json
from infermux.core.request import Message, Request, Text, ToolChoice

# The summary is base64, not encrypted, so it can be read after a restart or by another gateway.
_PREFIX = "infermux.v1."
_INSTRUCTION = (
    "This conversation is about to be replaced by your summary of it. Write that summary: what was"
    " asked for, what has been done and learnt, the names of any files, and what remains to do."
)


def summary_request(request: Request) -> Request:
    """Ask for a summary. The tools stay declared, so that the prompt prefix is still cached."""
    messages = (*request.messages, Message("user", (Text(_INSTRUCTION),)))
    return structs.replace(
        request, messages=messages, tool_choice=ToolChoice("none"), response_format=None
    )


def encode_summary(summary: str) -> str:
    return _PREFIX + base64.b64encode(summary.encode()).decode()


def decode_summary(item: Json) -> str | None:
    """Return a compaction item's summary, or None if another provider made the item."""
    content = item.get("encrypted_content")
    if not (isinstance(content, str) and content.startswith(_PREFIX)):
        return None
    try:
        return base64.b64decode(content.removeprefix(_PREFIX)).decode()
    except ValueError:
        return None
