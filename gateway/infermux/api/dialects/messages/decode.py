"""Anthropic's request bodies to `Request`s."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec import structs

from infermux.api.dialects import Json
from infermux.api.dialects.decoding import (
    check_message_count,
    check_tool_choice,
    document_part,
    engine_fields,
    output_cap,
    refuse_any,
    sampling_of,
    split_prefill,
    stop_strings,
    strip_billing_header,
    turned_off,
)
from infermux.api.dialects.messages import wire
from infermux.api.dialects.messages.client_tools import client_tool
from infermux.api.dialects.messages.encode import MessagesWriter
from infermux.api.dialects.messages.normalize import history_length, normalize
from infermux.api.dialects.normalize import as_text, left_out_note, parse_leniently, strip_opaque
from infermux.core.dialect import CountCall, GenerateCall
from infermux.core.domains import DomainFilter
from infermux.core.errors import InvalidRequest
from infermux.core.limits import Limits
from infermux.core.record import Record
from infermux.core.request import (
    JsonFormat,
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolResult,
    ToolUse,
)
from infermux.core.web_search import (
    DEFAULT_MAX_USES,
    TOOL_DESCRIPTION,
    TOOL_PARAMETERS,
    WebSearchTool,
)

B = TypeVar("B")
_MODES: dict[str, Literal["auto", "none"]] = {"auto": "auto", "none": "none"}
REFUSED = {"compaction": "Ask the model for a summary.", "thread": "Send the whole conversation."}


def decode_messages(raw: Json, limits: Limits, record: Record) -> GenerateCall:
    refuse_any(raw, REFUSED)
    if raw.get("mcp_servers"):
        record.leave_out("mcp_servers")
    body = parse_leniently(raw, wire.MessagesBody, lambda: normalize(raw, record))
    request = _request(raw, body, limits, record)
    writer = MessagesWriter(record, bool(request.thinking))
    return GenerateCall((request,), 1, bool(body.stream), writer)


def decode_count(raw: Json, limits: Limits, record: Record) -> CountCall:
    request = structs.replace(decode_messages(raw, limits, record).requests[0], extra={})
    return CountCall(request, lambda count: msgspec.json.encode(wire.TokenCount(count)))


def _request(raw: Json, body: wire.MessagesBody, limits: Limits, record: Record) -> Request:
    check_message_count(body.messages, limits, "messages")
    search = _web_search(body.tools or [])
    reader = _TurnReader(raw["messages"], _tools(body.tools or [], search, record), record)
    found = []
    if body.system:
        found.append(Message("system", tuple(Text(block.text) for block in _blocks(body.system))))
    for index, turn in enumerate(body.messages):
        found += reader.messages(turn, index)
    messages, prefill = split_prefill(strip_billing_header(found))
    choice, output = body.tool_choice or wire.ToolChoiceParam("auto"), body.output_config
    name = choice.name if choice.type == "tool" else None
    tools = reader.tools(name)
    parallel = not choice.disable_parallel_tool_use
    wanted = (output and output.format) or body.output_format
    return Request(
        model=body.model or "",
        messages=messages,
        prefill=prefill,
        tools=tools,
        tool_choice=check_tool_choice(_MODES.get(choice.type, "required"), name, parallel, tools),
        sampling=sampling_of(body),
        max_tokens=output_cap(body.max_tokens),
        turned_off=turned_off(body.max_tokens, body.stop_sequences),
        stop=stop_strings(body.stop_sequences),
        response_format=JsonFormat(wanted.schema) if wanted else None,
        # In this API, a model thinks only when it is asked to.
        thinking=body.thinking is not None and body.thinking.type != "disabled",
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        reasoning_effort=output.effort if output else None,
        extra=engine_fields(raw),
        web_search=search,
    )


def _tools(
    given: list[wire.ToolDefinition], search: WebSearchTool | None, record: Record
) -> dict[str, Tool]:
    # A hosted tool search is left out, so the tools that it would find must not be deferred.
    may_defer = not any((spec.type or "").startswith("tool_search") for spec in given)
    tools = {}
    for index, spec in enumerate(given):
        if spec.input_schema is None and spec.name and (known := client_tool(spec.type or "")):
            tools[spec.name] = Tool(spec.name, *known, bool(spec.strict))
        elif search and spec.input_schema is None and spec.type == search.kind:
            tools[search.name] = Tool(search.name, TOOL_DESCRIPTION, TOOL_PARAMETERS)
        elif spec.input_schema is None and spec.type not in (None, "custom"):
            record.leave_out(spec.type or "")
        elif spec.name is None:
            raise InvalidRequest(f"`tools[{index}]` has no name.", "Add one.", param="tools")
        else:
            description, schema = spec.description or "", spec.input_schema or {}
            deferred = may_defer and bool(spec.defer_loading)
            tools[spec.name] = Tool(spec.name, description, schema, bool(spec.strict), deferred)
    return tools


def _web_search(given: list[wire.ToolDefinition]) -> WebSearchTool | None:
    """Return the hosted search tool, unless there is none or a client's tool has its name."""
    own_names = {spec.name for spec in given if spec.input_schema is not None}
    for spec in given:
        name, kind = spec.name or "web_search", spec.type or ""
        if kind.startswith("web_search") and name not in own_names:
            max_uses = DEFAULT_MAX_USES if spec.max_uses is None else spec.max_uses
            domains = DomainFilter.of(spec.allowed_domains, spec.blocked_domains)
            return WebSearchTool(name, kind, max_uses, domains)
    return None


def _blocks(content: str | list[B]) -> Sequence[B | wire.TextBlock]:
    return [wire.TextBlock(content)] if isinstance(content, str) else content


class _TurnReader:
    """Decodes a body's turns, and notes which deferred tools they describe."""

    def __init__(self, raw_turns: list[Json], tools: dict[str, Tool], record: Record) -> None:
        self._raw_turns, self._tools, self._record = raw_turns, tools, record
        self._described: set[str] = set()

    @functools.cached_property
    def _history_length(self) -> int:
        return history_length(self._raw_turns)

    def tools(self, forced: str | None) -> tuple[Tool, ...]:
        """Return the tools that the model knows of. Call this after reading every turn."""
        return tuple(
            tool if name in self._described else structs.replace(tool, deferred=False)
            for name, tool in self._tools.items()
            if not tool.deferred or name in self._described or name == forced
        )

    def messages(self, turn: wire.InputMessage, index: int) -> Iterator[Message]:
        """Decode one turn. Each tool result in it becomes a message of its own."""
        parts: list[Part] = []
        has_results = False
        for block in _blocks(turn.content):
            match block:
                case wire.ToolResultBlock():
                    # A hosted tool's result is in the same turn as its call.
                    if turn.role == "assistant" and parts:
                        yield Message("assistant", tuple(parts))
                        parts = []
                    has_results = True
                    yield Message("tool", (self._result(block, index),))
                case wire.ToolUseBlock():
                    arguments = json.dumps(block.input or {}, ensure_ascii=False)
                    parts.append(ToolUse(block.id, block.name, arguments))
                case wire.ThinkingBlock():
                    parts += [Reasoning(block.thinking)] if block.thinking else []
                case wire.RedactedThinking():
                    note = left_out_note({"type": "redacted_thinking"}, self._record)
                    parts.append(Reasoning(note))
                case _:
                    parts.append(self._content(block, index))
        if parts or not has_results:
            yield Message(turn.role, tuple(parts))

    def _result(self, block: wire.ToolResultBlock, index: int) -> ToolResult:
        blocks = () if block.content is None else _blocks(block.content)
        parts = tuple(self._content(item, index) for item in blocks)
        return ToolResult(block.tool_use_id, (Text("Error:"), *parts) if block.is_error else parts)

    def _content(self, block: wire.Content, index: int) -> Text | Media:
        param = f"messages[{index}]"
        match block:
            case wire.TextBlock():
                return Text(block.text)
            case wire.ImageBlock(source=wire.UrlSource(url)):
                return Media("image", link=url, param=param)
            case wire.ImageBlock(source=wire.Base64Source(data)):
                return Media("image", base64=data, param=param)
            case wire.DocumentBlock(source=wire.DocumentSource("text", data)):
                return Text(f"{block.title}\n{data}" if block.title else data)
            case wire.DocumentBlock(source=wire.DocumentSource("content", _, content)):
                return Text("\n".join(filter(None, (block.title, as_text(strip_opaque(content))))))
            case wire.DocumentBlock(source=wire.DocumentSource("base64" | "url") as source):
                return document_part(source.data or source.url, block.title, param)
            case wire.ToolReference(name):
                return Text(self._describe(name))
            case wire.DocumentBlock(title=title) if index < self._history_length:
                return Text(left_out_note({"type": "document", "title": title}, self._record))
        cause = f"`{param}` has a document that is stored elsewhere."
        raise InvalidRequest(cause, "Send it as base64, text or a URL.", param=param)

    def _describe(self, name: str) -> str:
        """Describe a deferred tool inline. Declaring it would change the cached prompt prefix."""
        if (tool := self._tools.get(name)) is None:
            return f"The tool {name} is not available."
        self._described.add(name)
        facts = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now call this tool: {json.dumps(facts, ensure_ascii=False)}"
