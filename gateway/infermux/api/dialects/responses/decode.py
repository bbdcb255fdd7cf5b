"""Requests to the Responses API, as `Request`s."""

import json
from collections.abc import Iterable, Iterator

import msgspec
import structlog

from infermux.api.dialects import Json
from infermux.api.dialects.chat.wire import AudioPart, RefusalPart
from infermux.api.dialects.decoding import (
    check_message_count,
    check_tool_choice,
    document_part,
    engine_fields,
    output_cap,
    refuse_any,
    sampling_of,
    strip_billing_header,
    thinking_budget,
    turned_off,
)
from infermux.api.dialects.normalize import parse_leniently
from infermux.api.dialects.responses import wire
from infermux.api.dialects.responses.compaction import summary_request
from infermux.api.dialects.responses.echo import echo_fields
from infermux.api.dialects.responses.encode import CompactionWriter, ResponsesWriter
from infermux.api.dialects.responses.normalize import normalize
from infermux.api.dialects.responses.resources import listed_item
from infermux.api.dialects.responses.store import Store, not_stored
from infermux.api.dialects.responses.toolbox import Toolbox
from infermux.api.dialects.responses.web_search import RecentSearches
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
from infermux.core.web_search import WebSearchTool

_COMPACTION_TRIGGER = {"type": "compaction_trigger"}
REFUSED = {
    **dict.fromkeys(("background", "moderation"), "Leave it out."),
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send `instructions`.",
}

log = structlog.get_logger()


async def decode_response(
    store: Store, searches: RecentSearches, raw: Json, limits: Limits, record: Record
) -> GenerateCall:
    body = parse_leniently(raw, wire.ResponsesBody)
    refuse_any(raw, REFUSED)
    given, num_earlier = await _whole_input(body, store, limits, record)
    if compacts := bool(given) and given[-1]["type"] == _COMPACTION_TRIGGER["type"]:
        given.pop()
    given = [searches.with_output(record.caller, item) for item in given]
    items = parse_leniently({"input": given}, wire.Input, lambda: normalize(given, record)).input
    toolbox = Toolbox(body.tools or (), record)
    for item in items:
        if isinstance(item, wire.AdditionalTools):
            toolbox.add(item.tools, record, described=item.described)
    logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    messages = [Message("system", (Text(body.instructions),))] if body.instructions else []
    messages += _messages(items, toolbox)
    if not messages:
        raise InvalidRequest("`input` is empty.", "Send a message.", param="input")
    tools, choice = _tool_choice(body, toolbox)
    request = Request(
        model=body.model or "",
        messages=strip_billing_header(messages),
        tools=tools,
        tool_choice=choice,
        sampling=sampling_of(body),
        max_tokens=output_cap(body.max_output_tokens),
        turned_off=turned_off(body.max_output_tokens),
        response_format=_format(body.text.format if body.text else None),
        thinking_budget=thinking_budget(raw),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        logprobs=(body.top_logprobs or 0) if logprobs else None,
        extra=engine_fields(raw),
        web_search=_web_search(body, toolbox.web_search, tools),
    )
    writer_type = CompactionWriter if compacts else ResponsesWriter
    writer = writer_type(record, toolbox, echo_fields(raw, body), searches, body.include or ())

    async def save() -> None:
        """Store the response. If that fails, the reply is still sent."""
        response = writer.final_response
        output = (searches.with_output(record.caller, item) for item in response["output"])
        items = [*([] if compacts else given[num_earlier:]), *output]
        parent = None if compacts else body.previous_response_id or None
        try:
            await store.put(record.caller, response, items, parent, int(limits.stored_responses))
        except DiskError as error:
            log.warning("a response was not stored", id=record.id, reason=str(error))
            record.leave_out("store")

    # On a WebSocket, `generate: false` only warms the cache.
    is_stored = body.store is not False and raw.get("generate") is not False
    asked = summary_request(request) if compacts else request
    return GenerateCall((asked,), 1, bool(body.stream), writer, save if is_stored else None)


async def decode_count(
    store: Store, searches: RecentSearches, raw: Json, limits: Limits, record: Record
) -> CountCall:
    def render(count: int) -> bytes:
        return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": count})

    return CountCall(
        (await decode_response(store, searches, raw, limits, record)).requests[0], render
    )


async def decode_compact(
    store: Store, searches: RecentSearches, raw: Json, limits: Limits, record: Record
) -> GenerateCall:
    """Decode a request for a summary. Its reply also repeats the user's pending messages."""
    given, _ = await _whole_input(parse_leniently(raw, wire.ResponsesBody), store, limits, record)
    items = [*given, _COMPACTION_TRIGGER]
    changed = {"input": items, "previous_response_id": None, "stream": False, "store": False}
    call = await decode_response(store, searches, raw | changed, limits, record)
    assert isinstance(call.writer, CompactionWriter)
    asked = (item for item in given if item.get("role") == "user")
    call.writer.kept = [listed_item(item, f"msg_{record.id}_{n}") for n, item in enumerate(asked)]
    return call


async def _whole_input(
    body: wire.ResponsesBody, store: Store, limits: Limits, record: Record
) -> tuple[list[Json], int]:
    """Return all the items, with references resolved, and how many are from earlier responses."""
    previous = body.previous_response_id or ""
    earlier = await store.conversation(record.caller, previous) if previous else []
    if earlier is None:
        raise not_stored(previous, "previous_response_id")
    given = body.input
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    check_message_count([*earlier, *given], limits, "input")
    items = [item | {"type": _item_type(item)} for item in given]
    ids = [str(item.get("id")) for item in items if item["type"] == "item_reference"]
    # Repeated references would let a small body expand to many copies of a large item.
    if len(set(ids)) < len(ids):
        raise InvalidRequest("`input` has an item twice.", "Send it once.", param="input")
    stored = await store.output_items(record.caller, set(ids)) if ids else {}
    for at, item in enumerate(items):
        if item["type"] == "item_reference":
            items[at] = stored.get(str(item.get("id")), {"type": "lost_item"})
    return [*earlier, *items], len(earlier)


def _item_type(item: Json) -> str:
    is_message = "role" in item or "content" in item
    return str(item.get("type") or ("message" if is_message else "item_reference"))


def _messages(items: Iterable[wire.Item], toolbox: Toolbox) -> Iterator[Message]:
    """Decode the items. Consecutive items that the model wrote become one assistant message."""
    pending: list[Part] = []
    for index, item in enumerate(items):
        param, message = f"input[{index}]", None
        match item:
            case wire.MessageItem("assistant"):
                pending += _content(item.content, param)
            case wire.MessageItem(role):
                role = "user" if role == "user" else "system"
                message = Message(role, _content(item.content, param))
            case wire.ReasoningItem():
                words = "\n\n".join(part.text for part in item.content or item.summary or ())
                pending += [Reasoning(words)] if words else []
            case wire.FunctionCallItem():
                name = toolbox.flat_name(item.namespace, item.name)
                pending.append(ToolUse(item.call_id, name, item.arguments))
            case wire.CustomCallItem():
                name = toolbox.flat_name(item.namespace, item.name)
                arguments = json.dumps({"input": item.input}, ensure_ascii=False)
                pending.append(ToolUse(item.call_id, name, arguments))
            case wire.FunctionOutput():
                message = Message("tool", (ToolResult(item.call_id, _content(item.output, param)),))
        if message:
            if pending:
                yield Message("assistant", tuple(pending))
            yield message
            pending = []
    if pending:
        yield Message("assistant", tuple(pending))


def _content(given: str | list[wire.Content] | None, param: str) -> tuple[Text | Media, ...]:
    def part(item: wire.Content) -> Text | Media:
        if isinstance(item, wire.InputImage):
            return Media("image", link=item.image_url, param=param)
        if isinstance(item, wire.InputVideo):
            return Media("video", link=item.video_url, param=param)
        if isinstance(item, wire.InputFile):
            return document_part(item.content, item.filename, param)
        if isinstance(item, AudioPart):
            return Media("audio", base64=item.input_audio.data, param=param)
        return Text(item.refusal if isinstance(item, RefusalPart) else item.text)

    return (Text(given),) if isinstance(given, str) else tuple(map(part, given or ()))


def _tool_choice(body: wire.ResponsesBody, toolbox: Toolbox) -> tuple[tuple[Tool, ...], ToolChoice]:
    tools, parallel = tuple(toolbox.tools), body.parallel_tool_calls is not False
    chosen = body.tool_choice or "auto"
    if isinstance(chosen, str):
        return tools, check_tool_choice(chosen, None, parallel, tools)
    if chosen.type == "allowed_tools":
        names = set(map(toolbox.chosen_name, chosen.tools or ()))
        tools = tuple(tool for tool in tools if tool.name in names)
        return tools, check_tool_choice(chosen.mode, None, parallel, tools)
    name = toolbox.chosen_name(chosen)
    return tools, check_tool_choice("required", name, parallel, tools)


def _web_search(
    body: wire.ResponsesBody, search: WebSearchTool | None, tools: Iterable[Tool]
) -> WebSearchTool | None:
    if search is None or search.name not in (tool.name for tool in tools):
        return None
    limit = body.max_tool_calls
    return search if limit is None else msgspec.structs.replace(search, max_uses=limit)


def _format(given: wire.TextFormat | None) -> JsonFormat | None:
    if given is None or given.type == "text":
        return None
    if given.schema is None and given.type == "json_schema":
        raise InvalidRequest("`text.format` has no `schema`.", "Add it.", param="text.format")
    return JsonFormat(given.schema or {"type": "object"}, given.name, bool(given.strict))
