"""Running one web search, and making its results safe to show."""

import asyncio
from collections.abc import Sequence

import structlog

from infermux.core.domains import DomainFilter
from infermux.core.errors import InfermuxError
from infermux.core.web_search import SearchFailed, SearchProvider, SearchResult, SearchSettings
from infermux.observability.metrics import Metrics

MAX_QUERY_CHARACTERS = 1000
_MAX_URL_CHARACTERS = 1000
_MAX_TITLE_CHARACTERS = 200
_MAX_EXCERPT_CHARACTERS = 1000
_MAX_SITES_IN_QUERY = 8

log = structlog.get_logger()


class WebSearch:
    def __init__(self, provider: SearchProvider, settings: SearchSettings, metrics: Metrics):
        self._provider, self._settings, self._metrics = provider, settings, metrics

    async def results(
        self, query: str, domains: DomainFilter, count: int | None = None
    ) -> tuple[SearchResult, ...]:
        """Return the best results that pass the filter. Raises only `SearchFailed`."""
        try:
            found = await self._allowed(query, domains)
            if domains.allowed and not found:
                sites = (f"site:{site.host}" for site in domains.allowed[:_MAX_SITES_IN_QUERY])
                found = await self._allowed(f"{query} {' OR '.join(sites)}", domains)
        except SearchFailed as error:
            log.warning("a web search failed", reason=error.message)
            self._metrics.web_searches.labels("failed").inc()
            raise
        self._metrics.web_searches.labels("ok").inc()
        return tuple(map(_tidied, found[: count or self._settings.max_results]))

    async def _allowed(self, query: str, domains: DomainFilter) -> list[SearchResult]:
        unique: dict[str, SearchResult] = {}
        for result in await self._ask(query):
            if len(result.url) <= _MAX_URL_CHARACTERS and domains.allows(result.url):
                unique.setdefault(result.url, result)
        return list(unique.values())

    async def _ask(self, query: str) -> Sequence[SearchResult]:
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await self._provider.search(query, self._settings)
        except SearchFailed:
            raise
        except TimeoutError:
            raise SearchFailed("The search took too long.", "Raise `search.timeout`.") from None
        except InfermuxError as error:
            raise SearchFailed(error.cause, error.remedy) from None
        except Exception as error:
            # The error's own text may hold the query, or the provider's key.
            cause = f"The {self._provider.name} search provider raised {type(error).__name__}."
            raise SearchFailed(cause, "Report this to its author.") from None


def _tidied(result: SearchResult) -> SearchResult:
    title = _one_line(result.title, _MAX_TITLE_CHARACTERS) or result.url
    published = _one_line(result.published or "", _MAX_TITLE_CHARACTERS) or None
    return SearchResult(
        result.url, title, _one_line(result.content, _MAX_EXCERPT_CHARACTERS), published
    )


def _one_line(text: str, max_characters: int) -> str:
    """Return the text without line breaks or hidden characters. An ellipsis marks a cut."""
    shown = "".join(filter(str.isprintable, " ".join(text[: 2 * max_characters].split())))
    return shown if len(shown) <= max_characters else shown[: max_characters - 1] + "…"
