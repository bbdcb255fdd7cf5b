"""Tool calls on a model whose server renders the chat template itself.

The template is probed as it is for an engine in process, so a model has one syntax on every engine.
The gateway writes what the template would leave out, reads what the server leaves in its text, and
forces a call that the server does not.
"""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple

from msgspec import structs

from infermux.core.errors import InvalidModel, InvalidRequest
from infermux.core.events import Event, Finish, TextDelta, ToolCall
from infermux.core.model import Model
from infermux.core.request import Request, ToolChoice
from infermux.core.variant import Variant
from infermux.prompting.conversation import Conversation
from infermux.prompting.grammar import matches_schema
from infermux.prompting.parsing.lookup import syntax_named
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.recovery import recover_markup
from infermux.prompting.tool_syntaxes.tool_call_tag import Hermes
from infermux.prompting.tools_as_text import call_format, with_calls_as_text, with_tools_as_text

Ask = Callable[[Request], AsyncGenerator[Event, None]]
# More text than this before a required call means that the model is answering instead.
_PREAMBLE_CHARACTERS = 200


class _ServerTemplate(NamedTuple):
    # None if the model's syntax is not known.
    syntax: type[ToolSyntax] | None
    lists_tools: bool = True
    writes_calls: bool = True
    # The template's text. If it is unknown, the server is trusted to force a call itself.
    source: str = ""
    keeps_tool_role: bool = False


def needs_gateway(model: Model, variant: Variant, request: Request) -> bool:
    is_known = variant.parser or model.chat_template
    is_forced = request.tool_choice.mode == "required"
    needs_parsing = model.leaves_markup and bool(is_known or is_forced)
    return variant.capabilities.needs_tool_prompt or needs_parsing


async def reply_with_tools(
    ask: Ask, model: Model, variant: Variant, request: Request
) -> AsyncGenerator[Event, None]:
    """Yield the reply to a chat. `ask` gives the server's own reply to a request.

    A retry yields a second `Started`, which `dispatch` drops.
    """
    source = model.chat_template or ""
    settings = variant.parser, variant.tool_syntaxes, variant.capabilities.needs_tool_prompt
    template = await asyncio.to_thread(_probe_template, source, *settings)
    if not (template.lists_tools and template.writes_calls):
        events = _with_strict_calls(ask, template, request)
    elif request.tool_choice.mode == "required" and template.source:
        events = _forced_if_needed(ask, template, request)
    else:
        events = _parse_markup(ask(request), template, request)
    called, opening = False, ""
    async with aclosing(events):
        async for event in events:
            called = called or isinstance(event, ToolCall)
            if isinstance(event, TextDelta) and len(opening) <= _PREAMBLE_CHARACTERS:
                opening = (opening + event.text).lstrip()
            if isinstance(event, Finish) and not called:
                _check_enforced(request, opening, event)
            yield event


def _check_enforced(request: Request, opening: str, finish: Finish) -> None:
    """Refuse a reply without a call, if the server ignored what the request demanded of it.

    `opening` is the start of its text. A brace may begin JSON that `max_tokens` cut off.
    """
    is_prose, wanted = opening[:1] not in ("", "{"), request.response_format
    has_answered = is_prose or len(opening) > _PREAMBLE_CHARACTERS or finish.reason == "stop"
    if request.tool_choice.mode == "required" and has_answered:
        param, fault = "tool_choice", "made no call"
    elif is_prose and wanted and wanted.schema.get("type") == "object" and not request.prefill:
        param, fault = "response_format", "wrote no JSON"
    else:
        return
    raise InvalidRequest(
        f"The model's server {fault}, so it does not enforce `{param}`.",
        "Leave that out, or serve the model with the llamacpp engine.",
        param=param,
    )


@functools.lru_cache(maxsize=64)
def _probe_template(
    source: str, parser: str | None, among: tuple[type[ToolSyntax], ...], needs_tool_prompt: bool
) -> _ServerTemplate:
    try:
        if source:
            found = Conversation(source, parser, among)
            return _ServerTemplate(
                found.syntax, found.native_tools, found.writes_calls, source, found.keeps_tool_role
            )
    except InvalidModel:
        # The server's own Jinja takes some templates that ours does not.
        pass
    if needs_tool_prompt:
        return _ServerTemplate(Hermes, lists_tools=False, writes_calls=False)
    return _ServerTemplate(syntax_named(parser, among) if parser else None)


def _parse_markup(
    events: AsyncGenerator[Event, None], template: _ServerTemplate, request: Request
) -> AsyncGenerator[Event, None]:
    return recover_markup(events, template.syntax, request) if template.syntax else events


async def _with_own_syntax(
    ask: Ask, template: _ServerTemplate, request: Request
) -> AsyncGenerator[Event, None]:
    """Yield the reply, with the gateway writing and parsing the model's tool syntax itself."""

    def rewritten() -> Request:
        assert template.syntax
        syntax = template.syntax(template=template.source)
        mode = "none" if request.tool_choice.mode == "none" else "auto"
        choice = ToolChoice(mode, parallel=request.tool_choice.parallel)  # type: ignore[arg-type]
        asked = structs.replace(request, tool_choice=choice, response_format=call_format(request))
        if not template.writes_calls:
            asked = with_calls_as_text(asked, syntax, keeps_tool_role=template.keeps_tool_role)
        if asked.tools and not template.lists_tools:
            asked = with_tools_as_text(asked, syntax)
        return asked

    asked = await asyncio.to_thread(rewritten)
    is_bare_json = asked.response_format is not request.response_format
    if is_bare_json and asked.tools:
        # While a server may call tools, its grammar for them can take the schema's place.
        asked = structs.replace(asked, tool_choice=ToolChoice("none"))
    reader = template._replace(syntax=Hermes) if is_bare_json else template
    async with aclosing(_parse_markup(ask(asked), reader, request)) as events:
        async for event in events:
            yield event


async def _forced_if_needed(
    ask: Ask, template: _ServerTemplate, request: Request
) -> AsyncGenerator[Event, None]:
    """Let the server force the call. If the model answers instead, retry under a JSON schema."""
    held: list[TextDelta] = []
    called = False
    async with aclosing(_parse_markup(ask(request), template, request)) as events:
        async for event in events:
            if isinstance(event, TextDelta) and not called:
                held.append(event)
                if sum(len(delta.text) for delta in held) > _PREAMBLE_CHARACTERS:
                    break
                continue
            if isinstance(event, ToolCall) and not called:
                called = True
                for delta in held:
                    yield delta
            # A reply that reaches `max_tokens` inside its reasoning or a call is not retried.
            if isinstance(event, Finish) and not called and (held or event.reason == "stop"):
                break
            yield event
        else:
            return
    async with aclosing(_with_own_syntax(ask, template, request)) as events:
        async for event in events:
            yield event


async def _with_strict_calls(
    ask: Ask, template: _ServerTemplate, request: Request
) -> AsyncGenerator[Event, None]:
    """Yield the reply, but retry a call that breaks a strict tool's schema, under that schema."""
    is_free = request.tool_choice.mode == "auto" and not request.response_format
    strict = {tool.name: tool.parameters for tool in request.tools if tool.strict and is_free}
    async with aclosing(_with_own_syntax(ask, template, request)) as events:
        async for event in events:
            if isinstance(event, ToolCall) and event.name in strict:
                schema = strict[event.name]
                if not await asyncio.to_thread(
                    matches_schema, schema, event.arguments, or_unsure=False
                ):
                    choice = ToolChoice("required", event.name)
                    break
            yield event
        else:
            return
    forced = structs.replace(request, tool_choice=choice)
    async with aclosing(_with_own_syntax(ask, template, forced)) as events:
        async for event in events:
            yield event
