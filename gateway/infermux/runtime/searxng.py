"""The search provider for SearXNG, and for searx, whose JSON API it kept."""

import re

import httpx
import msgspec

from infermux.core.web_search import (
    SearchFailed,
    SearchProvider,
    SearchResult,
    SearchSettings,
    SearchThrottled,
)
from infermux.runtime.upstream.reading import read_body

# SearXNG reads such a word as a command: to choose engines or a language, or to redirect.
_COMMAND = re.compile(r"(?<!\S)[!:<?]\S*")
_HEADERS = {"user-agent": "infermux", "accept": "application/json"}


class _Result(msgspec.Struct, rename="camel"):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    published_date: str | None = None


class _Reply(msgspec.Struct):
    results: list[_Result]
    unresponsive_engines: list[object] = []


class SearXng(SearchProvider):
    name = "searxng"

    async def search(self, query: str, settings: SearchSettings) -> list[SearchResult]:
        try:
            reply = msgspec.json.decode(await _ask(query, settings.url), type=_Reply)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"The search server could not be reached ({type(error).__name__})."
            raise SearchFailed(cause, "Check `search.url`, and that it is running.") from None
        except (ValueError, RecursionError):
            cause = "The search server did not answer with SearXNG's JSON."
            raise SearchFailed(cause, "Check `search.url`.") from None
        if reply.unresponsive_engines and not reply.results:
            raise SearchFailed("SearXNG's engines did not respond.", "See its log.")
        return [
            SearchResult(one.url, one.title or "", one.content or "", one.published_date)
            for one in reply.results
            if one.url
        ]


async def _ask(query: str, base_url: str) -> bytes:
    from infermux.system.http_client import AiohttpTransport, HttpClient

    base = httpx.URL(base_url)
    url = base.copy_with(path=base.path.rstrip("/").removesuffix("/search") + "/search")
    # In a form, the query stays out of the logs of a web server in front of SearXNG.
    form = dict(base.params) | {"q": _COMMAND.sub(r'"\g<0>"', query), "format": "json"}
    async with (
        HttpClient(AiohttpTransport(decompress=True), timeout=httpx.Timeout(None)) as client,
        client.stream("POST", url.copy_with(query=None), data=form, headers=_HEADERS) as response,
    ):
        cause = f"The search server answered HTTP {response.status_code}."
        if response.status_code == 429:
            raise SearchThrottled(cause, "Add the gateway to the pass list of SearXNG's limiter.")
        if response.status_code == 403:
            raise SearchFailed(cause, "Add `json` to `search.formats` in SearXNG's settings.yml.")
        if response.status_code != 200:
            raise SearchFailed(cause, "Check `search.url`. A redirect is never followed.")
        return await read_body(response.aiter_raw())
