"""Requests to the Responses API, as `Request`s."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from infermux.api.dialects.chat.wire import AudioPart
from infermux.api.dialects.chat.wire import RefusalPart as Refusal
from infermux.api.dialects.decoding import (
    check_length,
    checked_choice,
    output_cap,
    sampling_of,
    without_cache_busters,
)
from infermux.api.dialects.responses import wire
from infermux.api.dialects.responses.encode import ResponsesWriter
from infermux.api.dialects.responses.store import Store
from infermux.api.dialects.responses.toolbox import Toolbox
from infermux.core.dialect import GenerateCall, parse_body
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
    ToolChoice,
    ToolResult,
    ToolUse,
)

# What hosted tools did in a conversation that began with another provider.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")
_UNSUPPORTED = ("background", "conversation", "prompt", "top_logprobs")
# The request's fields that a response repeats, with their defaults.
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("temperature", "top_p")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "store": True,
}


def decode_response(
    store: Store, raw: dict[str, Any], limits: Limits, record: Record
) -> GenerateCall:
    body = parse_body(raw, wire.ResponsesBody)
    for name in _UNSUPPORTED:
        if raw.get(name):
            raise InvalidRequest(f"`{name}` is not supported.", "Leave it out.", param=name)
    given = _whole_input(body, store, limits, record)
    items = parse_body({"input": given}, wire.Input).input
    added = (
        tool for item in items if isinstance(item, wire.AdditionalTools) for tool in item.tools
    )
    toolbox = Toolbox([*(body.tools or ()), *added], record)
    messages = [Message("system", (Text(body.instructions),))] if body.instructions else []
    messages += _messages(items, toolbox)
    if not messages:
        raise InvalidRequest("`input` is empty.", "Send a message.", param="input")
    tools, choice = _choice(body, toolbox)
    request = Request(
        model=body.model or "",
        messages=without_cache_busters(messages),
        tools=tools,
        tool_choice=choice,
        sampling=sampling_of(body),
        max_tokens=output_cap(body.max_output_tokens),
        response_format=_format(body.text.format if body.text else None),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )

    def keep(name: str, output: list[dict[str, Any]]) -> None:
        if body.store is not False:
            for item in output:
                store.put(record.caller, item["id"], [item], limits.stored_responses)
            store.put(record.caller, name, [*given, *output], limits.stored_responses)

    echo = {key: usual if raw.get(key) is None else raw[key] for key, usual in _ECHOED.items()}
    return GenerateCall(
        (request,), 1, bool(body.stream), ResponsesWriter(record, toolbox, echo, keep)
    )


def _whole_input(
    body: wire.ResponsesBody, store: Store, limits: Limits, record: Record
) -> list[dict[str, Any]]:
    """The items of the conversation, with the stored ones in place of their ids."""
    items = []
    if body.previous_response_id:
        items = store.get(record.caller, body.previous_response_id, "previous_response_id")
    given = body.input
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    check_length([*items, *given], limits, "input")
    referred = set()
    for item in given:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "item_reference":
            # A few bytes must not stand for a large item many times over.
            if (name := str(item.get("id"))) in referred:
                raise InvalidRequest("`input` has an item twice.", "Send it once.", param="input")
            referred.add(name)
            items += store.get(record.caller, name, "input")
        elif kind not in _HOSTED_CALLS:
            items.append(item | {"type": kind})
        # One reference may stand for a whole conversation.
        check_length(items, limits, "input")
    return items


def _messages(items: Iterable[wire.Item], toolbox: Toolbox) -> Iterator[Message]:
    """A run of the model's own items is one message."""
    own: list[Part] = []
    for index, item in enumerate(items):
        param, message = f"input[{index}]", None
        match item:
            case wire.MessageItem("assistant"):
                own += _content(item.content, param)
            case wire.MessageItem(role):
                role = "user" if role == "user" else "system"
                message = Message(role, _content(item.content, param))
            case wire.ReasoningItem():
                words = "\n\n".join(part.text for part in item.content or item.summary or ())
                own += [Reasoning(words)] * bool(words)
            case wire.FunctionCallItem():
                name = toolbox.flat_name(item.namespace, item.name)
                own.append(ToolUse(item.call_id, name, item.arguments))
            case wire.CustomCallItem():
                name = toolbox.flat_name(item.namespace, item.name)
                arguments = json.dumps({"input": item.input}, ensure_ascii=False)
                own.append(ToolUse(item.call_id, name, arguments))
            case wire.FunctionOutput():
                message = Message("tool", (ToolResult(item.call_id, _content(item.output, param)),))
        if message:
            yield from [Message("assistant", tuple(own))] * bool(own)
            yield message
            own = []
    if own:
        yield Message("assistant", tuple(own))


def _content(given: str | list[wire.Content] | None, param: str) -> tuple[Text | Media, ...]:
    def part(item: wire.Content) -> Text | Media:
        if isinstance(item, wire.InputImage):
            return Media("image", link=item.image_url, param=param)
        if isinstance(item, AudioPart):
            return Media("audio", base64=item.input_audio.data, param=param)
        return Text(item.refusal if isinstance(item, Refusal) else item.text)

    return (Text(given),) if isinstance(given, str) else tuple(map(part, given or ()))


def _choice(body: wire.ResponsesBody, toolbox: Toolbox) -> tuple[tuple[Tool, ...], ToolChoice]:
    tools, parallel = tuple(toolbox.tools), body.parallel_tool_calls is not False
    chosen = body.tool_choice or "auto"
    if isinstance(chosen, str):
        return tools, checked_choice(chosen, None, parallel, tools)
    if chosen.type == "allowed_tools":
        names = {toolbox.flat_name(one.namespace, one.name or "") for one in chosen.tools or ()}
        tools = tuple(tool for tool in tools if tool.name in names)
        return tools, checked_choice(chosen.mode, None, parallel, tools)
    name = toolbox.flat_name(chosen.namespace, chosen.name or chosen.type)
    return tools, checked_choice("required", name, parallel, tools)


def _format(given: wire.TextFormat | None) -> JsonFormat | None:
    if given is None or given.type == "text":
        return None
    if given.schema is None and given.type == "json_schema":
        raise InvalidRequest("`text.format` has no `schema`.", "Add it.", param="text.format")
    return JsonFormat(given.schema or {"type": "object"}, given.name)
