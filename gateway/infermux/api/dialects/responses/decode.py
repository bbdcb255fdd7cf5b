"""Requests to the Responses API, as `Request`s."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import structlog

from infermux.api.dialects.chat.wire import AudioPart
from infermux.api.dialects.chat.wire import RefusalPart as Refusal
from infermux.api.dialects.decoding import (
    attached,
    check_length,
    checked_choice,
    engine_fields,
    output_cap,
    refuse_any,
    sampling_of,
    turned_off,
    without_cache_busters,
)
from infermux.api.dialects.history import parse_mended
from infermux.api.dialects.responses import wire
from infermux.api.dialects.responses.compaction import summarizing
from infermux.api.dialects.responses.echo import echoed
from infermux.api.dialects.responses.encode import CompactionWriter, ResponsesWriter
from infermux.api.dialects.responses.mending import mended
from infermux.api.dialects.responses.store import Store, not_stored
from infermux.api.dialects.responses.stored import listed
from infermux.api.dialects.responses.toolbox import Toolbox
from infermux.core.dialect import CountCall, GenerateCall
from infermux.core.errors import DiskError, InvalidRequest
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

_TRIGGER = {"type": "compaction_trigger"}
REFUSED = {
    **dict.fromkeys(("background", "moderation"), "Leave it out."),
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send `instructions`.",
}

log = structlog.get_logger()


async def decode_response(
    store: Store, raw: dict[str, Any], limits: Limits, record: Record
) -> GenerateCall:
    body = parse_mended(raw, wire.ResponsesBody, dict)
    refuse_any(raw, REFUSED)
    given, num_earlier = await _whole_input(body, store, limits, record)
    if compacts := bool(given) and given[-1]["type"] == _TRIGGER["type"]:
        given.pop()
    items = parse_mended(
        {"input": given}, wire.Input, lambda: {"input": mended(given, record)}
    ).input
    toolbox = Toolbox(body.tools or (), record)
    for item in items:
        if isinstance(item, wire.AdditionalTools):
            toolbox.add(item.tools, record, described=item.described)
    logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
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
        turned_off=turned_off(body.max_output_tokens),
        response_format=_format(body.text.format if body.text else None),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        logprobs=(body.top_logprobs or 0) if logprobs else None,
        extra=engine_fields(raw),
    )

    finished: list[dict[str, Any]] = []

    async def save() -> None:
        """A reply that cannot be stored is still sent."""
        items = [*([] if compacts else given[num_earlier:]), *finished[-1]["output"]]
        parent = None if compacts else body.previous_response_id or None
        try:
            await store.put(
                record.caller, finished[-1], items, parent, int(limits.stored_responses)
            )
        except DiskError as error:
            log.warning("a response was not stored", id=record.id, reason=str(error))
            record.leave_out("store")

    writer = (CompactionWriter if compacts else ResponsesWriter)(
        record, toolbox, echoed(raw, body), finished.append
    )
    # A socket's `generate: false` only warms the cache.
    is_stored = body.store is not False and raw.get("generate") is not False
    asked = summarizing(request) if compacts else request
    return GenerateCall((asked,), 1, bool(body.stream), writer, save if is_stored else None)


async def decode_count(
    store: Store, raw: dict[str, Any], limits: Limits, record: Record
) -> CountCall:
    def render(count: int) -> bytes:
        return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": count})

    return CountCall((await decode_response(store, raw, limits, record)).requests[0], render)


async def decode_compact(
    store: Store, raw: dict[str, Any], limits: Limits, record: Record
) -> GenerateCall:
    """The user's own messages are kept beside the summary."""
    given, _ = await _whole_input(
        parse_mended(raw, wire.ResponsesBody, dict), store, limits, record
    )
    changed = {"input": [*given, _TRIGGER], "previous_response_id": None, "stream": False}
    call = await decode_response(store, raw | changed | {"store": False}, limits, record)
    assert isinstance(call.writer, CompactionWriter)
    asked = (item for item in given if item.get("role") == "user")
    call.writer.kept = [listed(item, f"msg_{record.id}_{at}") for at, item in enumerate(asked)]
    return call


async def _whole_input(
    body: wire.ResponsesBody, store: Store, limits: Limits, record: Record
) -> tuple[list[dict[str, Any]], int]:
    """The conversation's items, with stored ones in place of ids, and how many came before it."""
    earlier: list[dict[str, Any]] | None = []
    if name := body.previous_response_id:
        earlier = await store.conversation(record.caller, name)
    if earlier is None:
        raise not_stored(name or "", "previous_response_id")
    given = body.input
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    check_length([*earlier, *given], limits, "input")
    items = [item | {"type": _kind(item)} for item in given]
    names = [str(item.get("id")) for item in items if item["type"] == "item_reference"]
    # A few bytes must not stand for a large item many times over.
    if len(set(names)) < len(names):
        raise InvalidRequest("`input` has an item twice.", "Send it once.", param="input")
    stored = await store.output_items(record.caller, set(names)) if names else {}
    for at, item in enumerate(items):
        if item["type"] == "item_reference":
            items[at] = stored.get(str(item.get("id")), {"type": "lost_item"})
    return [*earlier, *items], len(earlier)


def _kind(item: dict[str, Any]) -> str:
    said = "role" in item or "content" in item
    return str(item.get("type") or ("message" if said else "item_reference"))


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
        if isinstance(item, wire.InputVideo):
            return Media("video", link=item.video_url, param=param)
        if isinstance(item, wire.InputFile):
            return attached(item.content, item.filename, param)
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
    return JsonFormat(given.schema or {"type": "object"}, given.name, bool(given.strict))
