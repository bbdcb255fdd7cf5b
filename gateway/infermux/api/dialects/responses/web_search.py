"""The items of OpenAI's web search tool, as they are written and as they are sent back."""

from collections import OrderedDict
from collections.abc import Iterable

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.citations import citations_in
from infermux.core.events import SearchEnded
from infermux.core.record import Caller
from infermux.core.web_search import SearchResult, results_as_text

# The field in which a `web_search_call` item holds the text that the model saw. No client gets it.
OUTPUT_FIELD = "infermux_output"
_MAX_REMEMBERED_SEARCHES = 1024


class _Action(msgspec.Struct):
    query: str = ""


class SearchCall(msgspec.Struct):
    action: _Action
    infermux_output: str


class RecentSearches:
    """The results of the latest searches. Codex sends a search's item back without them."""

    def __init__(self) -> None:
        self._texts: OrderedDict[tuple[bytes, str], str] = OrderedDict()

    def remember(self, caller: Caller, item_id: str, search: SearchEnded) -> None:
        self._texts[caller.identity, item_id] = results_as_text(search.results, search.fault)
        if len(self._texts) > _MAX_REMEMBERED_SEARCHES:
            self._texts.popitem(last=False)

    def with_output(self, caller: Caller, item: Json) -> Json:
        """Return the item with its results, if it is one of this caller's recent searches."""
        key = caller.identity, str(item.get("id"))
        if item["type"] != "web_search_call" or key not in self._texts:
            return item
        self._texts.move_to_end(key)
        return item | {OUTPUT_FIELD: self._texts[key]}


def action(query: str) -> Json:
    return {"type": "search", "query": query, "queries": [query]}


def outcome_fields(search: SearchEnded, include: Iterable[str]) -> Json:
    fields: Json = {"action": action(search.query)}
    if "web_search_call.action.sources" in include:
        fields["action"]["sources"] = [{"type": "url", "url": one.url} for one in search.results]
    if "web_search_call.results" in include:
        fields["results"] = [
            {"type": "text_result", "url": one.url, "title": one.title, "snippet": one.content}
            for one in search.results
        ]
    return fields


def annotations(text: str, results: Iterable[SearchResult]) -> list[Json]:
    return [
        {"type": "url_citation", "url": result.url, "title": result.title}
        | {"start_index": start, "end_index": end}
        for start, end, result in citations_in(text, results)
    ]
