"""Reading and deleting a stored response, and listing its input."""

import re
from collections.abc import Mapping

from infermux.api.dialects import Json
from infermux.api.dialects.responses.store import Store, not_stored
from infermux.api.dialects.responses.web_search import OUTPUT_FIELD
from infermux.core.dialect import Resource
from infermux.core.errors import InvalidRequest, NotStored, quote
from infermux.core.record import Caller

_DEFAULT_PAGE_ITEMS = 20
_MAX_PAGE_ITEMS = 100


def resources(store: Store) -> tuple[Resource, ...]:
    def missing(name: str) -> NotStored:
        return NotStored(not_stored(name, "id").cause, param="id")

    async def read(name: str, query: Mapping[str, str], caller: Caller) -> Json:
        if query.get("stream") == "true":
            raise InvalidRequest("A stored response is not streamed.", param="stream")
        if (response := await store.response(caller, name)) is None:
            raise missing(name)
        return response

    async def delete(name: str, query: Mapping[str, str], caller: Caller) -> Json:
        if not await store.delete(caller, name):
            raise missing(name)
        return {"id": name, "object": "response", "deleted": True}

    async def inputs(name: str, query: Mapping[str, str], caller: Caller) -> Json:
        written = len((await read(name, {}, caller))["output"])
        whole = await store.conversation(caller, name) or []
        given = enumerate(whole[: len(whole) - written])
        return _page([listed_item(item, f"item_{name}_{at}") for at, item in given], query)

    path = "/v1/responses/{id}"
    return (
        Resource(method="GET", path=path, summary="Give a stored response.", answer=read),
        Resource(method="DELETE", path=path, summary="Delete a stored response.", answer=delete),
        Resource(
            method="GET", path=f"{path}/input_items", summary="List its input.", answer=inputs
        ),
    )


def listed_item(item: Json, default_id: str) -> Json:
    """Fill in the fields that are optional in a request, but required when an item is listed."""
    item = {"status": "completed"} | item | {"id": item.get("id") or default_id}
    item.pop(OUTPUT_FIELD, None)
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        own = {"type": "output_text", "annotations": [], "logprobs": []}
        part = own if item.get("role") == "assistant" else {"type": "input_text"}
        item["content"] = [part | {"text": text}]
    return item


def _page(items: list[Json], query: Mapping[str, str]) -> Json:
    limit = query.get("limit", str(_DEFAULT_PAGE_ITEMS))
    if not (re.fullmatch("[0-9]{1,8}", limit) and 0 < int(limit) <= _MAX_PAGE_ITEMS):
        raise InvalidRequest(f"`limit` must be from 1 to {_MAX_PAGE_ITEMS}.", param="limit")
    items = items if query.get("order") == "asc" else items[::-1]
    if after := query.get("after"):
        if after not in (ids := [item["id"] for item in items]):
            raise InvalidRequest(f"The response has no input {quote(after)}.", param="after")
        items = items[ids.index(after) + 1 :]
    page = items[: int(limit)]
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    ends = {"first_id": first, "last_id": last, "has_more": len(page) < len(items)}
    return {"object": "list", "data": page} | ends
