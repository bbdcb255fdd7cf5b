"""Writing server-sent events."""

from typing import Any

import msgspec

EVENT_STREAM = "text/event-stream; charset=utf-8"


def named_event(data: dict[str, Any]) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def plain_event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
