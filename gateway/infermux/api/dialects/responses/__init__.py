"""OpenAI's Responses API."""

import functools

from infermux.api.dialects.responses.decode import decode_response
from infermux.api.dialects.responses.store import Store
from infermux.api.dialects.responses.wire import ResponsesBody
from infermux.api.dialects.sse import EVENT_STREAM
from infermux.core.dialect import Dialect, Endpoint


def responses_dialect() -> Dialect:
    """Each has its own store of earlier responses."""
    endpoint = Endpoint(
        name="responses",
        path="/v1/responses",
        summary="Continue a conversation, in OpenAI's Responses API.",
        decode=functools.partial(decode_response, Store()),
        stream_type=EVENT_STREAM,
        body=ResponsesBody,
    )
    return Dialect(name="responses", endpoints=(endpoint,))
