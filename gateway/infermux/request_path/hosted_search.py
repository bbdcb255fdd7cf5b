"""A reply in which the gateway runs the model's web searches, and lets the model go on."""

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from msgspec import structs

from infermux.core.errors import ContextLengthExceeded, InvalidRequest
from infermux.core.events import (
    Event,
    Finish,
    ReasoningDelta,
    SearchBegan,
    SearchEnded,
    Started,
    TextDelta,
    ToolCall,
    Usage,
)
from infermux.core.record import Record
from infermux.core.request import Message, Part, Reasoning, Request, Text, ToolResult, ToolUse
from infermux.core.web_search import SearchFailed, SearchFault, WebSearchTool, results_as_text
from infermux.request_path.choices import Generate
from infermux.request_path.web_search import MAX_QUERY_CHARACTERS, WebSearch


class _Arguments(msgspec.Struct):
    query: str


def without_search(request: Request, record: Record) -> Request:
    """Leave out a request's search tool, on a gateway that has no search."""
    if (search := request.web_search) is None:
        return request
    rest, choice = _without_tool(request), request.tool_choice
    if choice.mode == "required" and (choice.name == search.name or not rest.tools):
        cause = "`tool_choice` requires a web search, and this gateway has none."
        raise InvalidRequest(cause, "Set `search.url` in its config.", param="tool_choice")
    record.leave_out(search.kind)
    return rest


def _without_tool(request: Request) -> Request:
    assert request.web_search
    tools = tuple(tool for tool in request.tools if tool.name != request.web_search.name)
    return structs.replace(request, tools=tools, web_search=None)


class SearchingReply:
    """One reply, made of a generation for each round of searches and one for the answer."""

    def __init__(
        self, generate: Generate, web: WebSearch, tool: WebSearchTool, record: Record
    ) -> None:
        self._generate, self._web, self._tool, self._record = generate, web, tool, record
        self._num_searches = self._round_tokens = 0
        self._finish: Finish | None = None

    async def events(self, request: Request) -> AsyncGenerator[Event, None]:
        while True:
            reasoning, text, calls = list[str](), [request.prefill], list[ToolCall]()
            try:
                async with aclosing(self._generate(request)) as events:
                    async for event in events:
                        if isinstance(event, Finish):
                            self._add(event)
                        elif isinstance(event, ToolCall):
                            calls.append(event)
                        elif not (isinstance(event, Started) and self._finish):
                            if isinstance(event, TextDelta | ReasoningDelta):
                                is_text = isinstance(event, TextDelta)
                                (text if is_text else reasoning).append(event.text)
                            yield event
            except ContextLengthExceeded:
                if self._finish is None:
                    raise
                # The results filled the window. The client has them, and can compact.
                yield structs.replace(self._finish, reason="length")
                return
            assert self._finish
            said: list[Part] = [Reasoning("".join(reasoning)), Text("".join(text))]
            said = [part for part in said if isinstance(part, Reasoning | Text) and part.text]
            searches = [call for call in calls if call.name == self._tool.name]
            others = [call for call in calls if call.name != self._tool.name]
            messages = list(request.messages)
            for call in searches:
                yield (began := SearchBegan(secrets.token_hex(12), _query_of(call)))
                yield (ended := await self._search(began))
                messages += _as_messages(said, self._tool.name, ended)
                said = []
            for call in others:
                yield call
            is_cut = self._finish.reason not in ("stop", "tool_calls")
            if others or not searches or is_cut:
                yield self._finish
                return
            tokens_left = request.max_tokens and request.max_tokens - self._round_tokens
            if request.web_search is None or (tokens_left is not None and tokens_left < 1):
                yield structs.replace(self._finish, reason="length")
                return
            request = self._next_request(request, messages, tokens_left)

    def _add(self, finish: Finish) -> None:
        """Add a round's usage.

        Agents read a prompt's length to see how full the window is, so the client is told only the
        last one. What the earlier rounds prefilled is taken off its cached tokens.
        """
        usage, before = finish.usage, self._finish.usage if self._finish else Usage()
        cached = max(usage.cached - (before.prompt - before.cached), 0)
        total = structs.replace(usage + before, prompt=usage.prompt, cached=cached)
        uncounted = usage.cached + before.cached - cached
        self._record.used_unreported(Usage(before.prompt, cached=uncounted))
        self._finish, self._round_tokens = structs.replace(finish, usage=total), usage.completion

    def _next_request(
        self, request: Request, messages: list[Message], max_tokens: int | None
    ) -> Request:
        choice = structs.replace(request.tool_choice, mode="auto", name=None)
        request = structs.replace(
            request, messages=tuple(messages), prefill="", tool_choice=choice, max_tokens=max_tokens
        )
        # Removing the tool spoils the cache, so the model is first refused twice.
        return _without_tool(request) if self._num_searches > self._tool.max_uses + 1 else request

    async def _search(self, began: SearchBegan) -> SearchEnded:
        self._num_searches += 1
        fault: SearchFault
        if self._num_searches > self._tool.max_uses:
            fault = "max_uses_exceeded"
        elif not began.query.strip():
            fault = "invalid_tool_input"
        elif len(began.query) > MAX_QUERY_CHARACTERS:
            fault = "query_too_long"
        else:
            try:
                results = await self._web.results(began.query, self._tool.domains)
                return SearchEnded(began.id, began.query, results)
            except SearchFailed as error:
                fault = error.fault
        return SearchEnded(began.id, began.query, fault=fault)


def _query_of(call: ToolCall) -> str:
    try:
        return msgspec.json.decode(call.arguments, type=_Arguments).query
    except (ValueError, RecursionError):
        return ""


def _as_messages(said: list[Part], tool: str, search: SearchEnded) -> list[Message]:
    """Write a search as the dialects will decode it from the next request, so it stays cached."""
    call = ToolUse(search.id, tool, json.dumps({"query": search.query}, ensure_ascii=False))
    result = ToolResult(search.id, (Text(results_as_text(search.results, search.fault)),))
    return [Message("assistant", (*said, call)), Message("tool", (result,))]
