"""OpenAI's Responses API."""

import functools

from infermux.api.dialects.responses.decode import decode_compact, decode_count, decode_response
from infermux.api.dialects.responses.resources import resources
from infermux.api.dialects.responses.store import Store
from infermux.api.dialects.responses.web_search import RecentSearches
from infermux.api.dialects.responses.wire import ResponsesBody
from infermux.api.dialects.sse import EVENT_STREAM
from infermux.core.dialect import Dialect, Endpoint


def responses_dialect() -> Dialect:
    store, searches = Store(), RecentSearches()
    endpoints = (
        Endpoint(
            name="responses",
            path="/v1/responses",
            summary="Continue a conversation, in OpenAI's Responses API.",
            decode=functools.partial(decode_response, store, searches),
            stream_type=EVENT_STREAM,
            body=ResponsesBody,
        ),
        Endpoint(
            name="count_tokens",
            path="/v1/responses/input_tokens",
            summary="Measure a prompt. Nothing is downloaded, loaded or evicted.",
            decode=functools.partial(decode_count, store, searches),
            body=ResponsesBody,
        ),
        Endpoint(
            name="compact",
            path="/v1/responses/compact",
            summary="Have the model summarise a conversation, as items to go on from.",
            decode=functools.partial(decode_compact, store, searches),
            body=ResponsesBody,
        ),
    )
    return Dialect(
        name="responses", endpoints=endpoints, resources=resources(store), expire=store.expire
    )
