"""OpenAI's chat completions and plain completions."""

from infermux.api.dialects.chat import wire
from infermux.api.dialects.chat.decode import decode_chat, decode_completion
from infermux.api.dialects.sse import EVENT_STREAM
from infermux.core.dialect import Dialect, Endpoint

CHAT = Dialect(
    name="chat",
    endpoints=(
        Endpoint(
            name="chat",
            path="/v1/chat/completions",
            summary="Continue a conversation.",
            decode=decode_chat,
            stream_type=EVENT_STREAM,
            body=wire.ChatBody,
            reply=wire.Completion,
        ),
        Endpoint(
            name="completions",
            path="/v1/completions",
            summary="Continue raw text, with no chat template.",
            decode=decode_completion,
            stream_type=EVENT_STREAM,
            body=wire.CompletionBody,
            reply=wire.Completion,
        ),
    ),
)
