"""Anthropic's request bodies to `Request`s."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import structs

from infermux.api.dialects.decoding import (
    attached,
    check_length,
    checked_choice,
    engine_fields,
    output_cap,
    refuse_any,
    sampling_of,
    split_prefill,
    turned_off,
    without_cache_busters,
)
from infermux.api.dialects.history import as_text, legible, note, parse_mended
from infermux.api.dialects.messages import wire
from infermux.api.dialects.messages.client_tools import client_tool
from infermux.api.dialects.messages.encode import MessagesWriter
from infermux.api.dialects.messages.mending import mended
from infermux.core.dialect import CountCall, GenerateCall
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

_MODES: dict[str, Literal["auto", "none"]] = {"auto": "auto", "none": "none"}
REFUSED = {"compaction": "Ask the model for a summary.", "thread": "Send the whole conversation."}


def decode_messages(raw: dict[str, Any], limits: Limits, record: Record) -> GenerateCall:
    body = _parsed(raw, record)
    request = structs.replace(_request(body, limits, record), extra=engine_fields(raw))
    return GenerateCall(
        (request,), 1, bool(body.stream), MessagesWriter(record, bool(request.thinking))
    )


def decode_count(raw: dict[str, Any], limits: Limits, record: Record) -> CountCall:
    request = _request(_parsed(raw, record), limits, record)
    return CountCall(request, lambda count: msgspec.json.encode(wire.TokenCount(count)))


def _parsed(raw: dict[str, Any], record: Record) -> wire.MessagesBody:
    refuse_any(raw, REFUSED)
    if raw.get("mcp_servers"):
        record.leave_out("mcp_servers")
    return parse_mended(raw, wire.MessagesBody, lambda: mended(raw, record))


def _request(body: wire.MessagesBody, limits: Limits, record: Record) -> Request:
    check_length(body.messages, limits, "messages")
    reader = _Reader(_tools(body.tools or [], record), record)
    system = [wire.TextBlock(body.system)] if isinstance(body.system, str) else body.system
    found = (
        [Message("system", tuple(Text(b.text) for b in system))] if body.system and system else []
    )
    for index, turn in enumerate(body.messages):
        found += reader.messages(turn, f"messages[{index}]", is_last=turn is body.messages[-1])
    messages, prefill = split_prefill(without_cache_busters(found))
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
        tool_choice=checked_choice(_MODES.get(choice.type, "required"), name, parallel, tools),
        sampling=sampling_of(body),
        max_tokens=output_cap(body.max_tokens),
        turned_off=turned_off(body.max_tokens, body.stop_sequences),
        stop=tuple(stop for stop in body.stop_sequences or () if stop),
        response_format=JsonFormat(wanted.schema) if wanted else None,
        # In this API, a model thinks only when it is asked to.
        thinking=body.thinking is not None and body.thinking.type != "disabled",
        reasoning_effort=output.effort if output else None,
    )


def _tools(given: list[wire.ToolDefinition], record: Record) -> dict[str, Tool]:
    # With the search for tools left out, a deferred tool could never be found.
    searches = not any((spec.type or "").startswith("tool_search") for spec in given)
    tools = {}
    for index, spec in enumerate(given):
        if spec.input_schema is None and spec.name and (known := client_tool(spec.type or "")):
            tools[spec.name] = Tool(spec.name, *known, bool(spec.strict))
        elif spec.input_schema is None and spec.type not in (None, "custom"):
            record.leave_out(spec.type or "")
        elif spec.name is None:
            raise InvalidRequest(f"`tools[{index}]` has no name.", "Add one.", param="tools")
        else:
            flags = bool(spec.strict), bool(spec.defer_loading) and searches
            tools[spec.name] = Tool(
                spec.name, spec.description or "", spec.input_schema or {}, *flags
            )
    return tools


class _Reader:
    def __init__(self, tools: dict[str, Tool], record: Record) -> None:
        self._tools, self._record = tools, record
        # True in a turn that a user has just written, where nothing may be left out.
        self._is_demand = False
        self._described: set[str] = set()

    def tools(self, forced: str | None) -> tuple[Tool, ...]:
        """Those that the model knows of, once the messages have been read."""
        return tuple(
            tool if name in self._described else structs.replace(tool, deferred=False)
            for name, tool in self._tools.items()
            if not tool.deferred or name in self._described or name == forced
        )

    def messages(self, turn: wire.InputMessage, param: str, *, is_last: bool) -> Iterator[Message]:
        """Results come in a user's turn here, and are messages of their own elsewhere."""
        parts: list[Part] = []
        answers = False
        blocks = [wire.TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content
        results = is_last and any(isinstance(block, wire.ToolResultBlock) for block in blocks)
        self._is_demand = is_last and turn.role == "user" and not results
        for block in blocks:
            match block:
                case wire.ToolResultBlock():
                    # A hosted tool's result is in the same turn as its call.
                    if turn.role == "assistant" and parts:
                        yield Message("assistant", tuple(parts))
                        parts = []
                    answers = True
                    yield Message("tool", (self._result(block, param),))
                case wire.ToolUseBlock():
                    arguments = json.dumps(block.input or {}, ensure_ascii=False)
                    parts.append(ToolUse(block.id, block.name, arguments))
                case wire.ThinkingBlock():
                    parts += [Reasoning(block.thinking)] * bool(block.thinking)
                case wire.RedactedThinking():
                    parts.append(Reasoning(note({"type": "redacted_thinking"}, self._record)))
                case _:
                    parts.append(self._content(block, param))
        if parts or not answers:
            yield Message(turn.role, tuple(parts))

    def _result(self, block: wire.ToolResultBlock, param: str) -> ToolResult:
        given = [wire.TextBlock(block.content)] if isinstance(block.content, str) else block.content
        parts = [self._content(item, param) for item in given or ()]
        return ToolResult(block.tool_use_id, (*[Text("Error:")] * bool(block.is_error), *parts))

    def _content(self, block: wire.Content, param: str) -> Text | Media:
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
                return Text("\n".join(filter(None, (block.title, as_text(legible(content))))))
            case wire.DocumentBlock(source=wire.DocumentSource("base64" | "url") as source):
                return attached(source.data or source.url, block.title, param)
            case wire.ToolReference(name):
                return Text(self._describe(name))
        if not self._is_demand:
            facts = {"type": "document", "title": getattr(block, "title", None)}
            return Text(note(facts, self._record))
        cause = f"`{param}` has a document that is stored elsewhere."
        raise InvalidRequest(cause, "Send it as base64, text or a URL.", param=param)

    def _describe(self, name: str) -> str:
        """In place, since adding it to the declared tools would change the prompt's start."""
        if (tool := self._tools.get(name)) is None:
            return f"The tool {name} is not available."
        self._described.add(name)
        facts = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now call this tool: {json.dumps(facts, ensure_ascii=False)}"
