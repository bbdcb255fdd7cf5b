"""Anthropic's Messages API."""

from infermux.api.dialects.messages import wire
from infermux.api.dialects.messages.decode import decode_count, decode_messages
from infermux.api.dialects.messages.encode import error_body
from infermux.api.dialects.sse import EVENT_STREAM
from infermux.core.dialect import Dialect, Endpoint

MESSAGES = Dialect(
    name="messages",
    endpoints=(
        Endpoint(
            name="messages",
            path="/v1/messages",
            summary="Continue a conversation, in Anthropic's Messages API.",
            decode=decode_messages,
            stream_type=EVENT_STREAM,
            body=wire.MessagesBody,
        ),
        Endpoint(
            name="count_tokens",
            path="/v1/messages/count_tokens",
            summary="Measure a prompt. Nothing is downloaded, loaded or evicted.",
            decode=decode_count,
            body=wire.MessagesBody,
            reply=wire.TokenCount,
        ),
    ),
    error_body=error_body,
)
