"""Finding where a reply cites the results of its web searches."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from infermux.core.web_search import SearchResult

# What may follow a whole URL in prose or Markdown: punctuation, and then a space or the end.
_URL_END = r"/?(?=[)\]>\"'`*]|[^\x00-\x7f\w]|[.,;:!?]*(?:\s|\Z|[)\]]))"


class Citation(NamedTuple):
    start: int
    end: int
    result: SearchResult


def citations_in(text: str, results: Iterable[SearchResult]) -> list[Citation]:
    """Return each place where the text gives a result's URL, in order."""
    by_url = {result.url.removesuffix("/"): result for result in results}
    if not by_url:
        return []
    urls = "|".join(map(re.escape, sorted(by_url, key=len, reverse=True)))
    found = re.finditer(f"({urls}){_URL_END}", text)
    return [Citation(*match.span(), by_url[match[1]]) for match in found]
