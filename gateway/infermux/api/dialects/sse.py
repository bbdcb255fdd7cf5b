"""Writing server-sent events."""

import msgspec

from infermux.api.dialects import Json

EVENT_STREAM = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"


def named_event(data: Json) -> bytes:
    """Encode an event whose name is its `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def plain_event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
