"""Ollama's web search, which its clients call directly, with no model."""

from typing import Annotated

from litestar import Controller, post
from msgspec import Meta, Struct, field

from infermux.api.routes.dependencies import CallerDep, GatewayDep, Payload
from infermux.core.domains import DomainFilter
from infermux.core.errors import Forbidden, InvalidRequest
from infermux.request_path.web_search import MAX_QUERY_CHARACTERS

_Count = Annotated[int, Meta(ge=0, le=50)]


class Search(Struct):
    query: Annotated[str, Meta(pattern=r"\S", max_length=MAX_QUERY_CHARACTERS)]
    max_results: _Count | None = None
    # Ollama's JavaScript client sends this spelling.
    max_results_camel: _Count | None = field(default=None, name="maxResults")


class Page(Struct):
    title: str
    url: str
    content: str


class Pages(Struct):
    results: list[Page]


class OllamaSearchController(Controller):
    @post(["/api/web_search", "/api/experimental/web_search"], status_code=200)
    async def web_search(
        self, gateway: GatewayDep, caller: CallerDep, payload: Payload[Search]
    ) -> Pages:
        """Search the web, through the config's `search.url`."""
        if not caller.models:
            raise Forbidden("A key that may use no model may not search.", "Use another key.")
        if (web := gateway.web_search()) is None:
            raise InvalidRequest(
                "This gateway has no web search.", "Set `search.url` in its config."
            )
        count = payload.max_results or payload.max_results_camel
        found = await web.results(payload.query, DomainFilter(), count)
        return Pages([Page(one.title, one.url, one.content) for one in found])
