"""The blocks of Anthropic's web search tool, as they are written and as they are sent back."""

import base64
from collections.abc import Iterable
from typing import Any

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.citations import citations_in
from infermux.core.events import SearchBegan, SearchEnded
from infermux.core.web_search import SearchResult, results_as_text

# An excerpt is base64, not encrypted, so it can be read after a restart or by another gateway.
_PREFIX = "infermux.v1."
_MAX_CITED_CHARACTERS = 150


class _SentResult(msgspec.Struct):
    url: str
    title: str
    encrypted_content: str
    page_age: str | None = None


class _SentError(msgspec.Struct):
    error_code: str


def use_block(search: SearchBegan, arguments: Json) -> Json:
    call = {"id": f"srvtoolu_{search.id}", "name": "web_search", "input": arguments}
    return {"type": "server_tool_use", **call}


def result_block(search: SearchEnded) -> Json:
    content: object = [
        {"type": "web_search_result", "url": one.url, "title": one.title}
        | {"encrypted_content": _encoded(one.content), "page_age": one.published}
        for one in search.results
    ]
    if search.fault:
        content = {"type": "web_search_tool_result_error", "error_code": search.fault}
    answer = {"tool_use_id": f"srvtoolu_{search.id}", "content": content}
    return {"type": "web_search_tool_result", **answer}


def citations(text: str, results: Iterable[SearchResult]) -> list[Json]:
    cited = dict.fromkeys(citation.result for citation in citations_in(text, results))
    return [
        {"type": "web_search_result_location", "url": one.url, "title": one.title}
        | {"cited_text": one.content[:_MAX_CITED_CHARACTERS], "encrypted_index": _encoded(one.url)}
        for one in cited
    ]


def result_text(content: Any) -> str | None:
    """Return the text that the model saw for a result block, or None if another server made it."""
    try:
        sent = msgspec.convert(content, list[_SentResult] | _SentError)
        if isinstance(sent, _SentError):
            return results_as_text((), sent.error_code)
        return results_as_text([_decoded(one) for one in sent])
    except ValueError:
        return None


def _encoded(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def _decoded(sent: _SentResult) -> SearchResult:
    if not sent.encrypted_content.startswith(_PREFIX):
        raise ValueError("the excerpt is encrypted")
    content = base64.b64decode(sent.encrypted_content.removeprefix(_PREFIX)).decode()
    return SearchResult(sent.url, sent.title, content, sent.page_age)
