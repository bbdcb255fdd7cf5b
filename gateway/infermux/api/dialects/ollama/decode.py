"""Ollama's request bodies to `Request`s."""

import math
from collections.abc import Iterator, Sequence

from infermux.api.dialects import Json
from infermux.api.dialects.chat.decode import parse_tools
from infermux.api.dialects.decoding import (
    arguments_text,
    check_message_count,
    output_cap,
    parse_switch,
    raw_prompt_fields,
    split_prefill,
    stop_strings,
    turned_off,
)
from infermux.api.dialects.ollama import wire
from infermux.api.dialects.ollama.context import decode_context, has_lost_image
from infermux.api.dialects.ollama.encode import ChatWriter, GenerateWriter, LineWriter
from infermux.core.dialect import GenerateCall, LoadCall, parse_body
from infermux.core.errors import InvalidRequest, quote
from infermux.core.extras import SAMPLER_HINTS, demanded
from infermux.core.limits import Limits
from infermux.core.record import Record
from infermux.core.request import (
    JsonFormat,
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Role,
    Sampling,
    Text,
    ToolResult,
    ToolUse,
)
from infermux.core.units import Duration

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}
_LOST_CONTEXT = "[The conversation so far was with another server, and cannot be read here.]"


def decode_chat(raw: Json, limits: Limits, record: Record) -> GenerateCall | LoadCall:
    body = parse_body(raw, wire.ChatBody)
    record.keep_alive, writer = parse_keep_alive(body), ChatWriter(record, body.model)
    if not body.messages:
        return _load_call(body, record, writer)
    check_message_count(body.messages, limits, "messages")
    messages, prefill = split_prefill(tuple(_messages(body.messages)))
    tools = parse_tools(body.tools or [], record)
    request = Request(
        **_settings(raw, body, record), messages=messages, prefill=prefill, tools=tools
    )
    return GenerateCall((request,), 1, body.stream is not False, writer)


def decode_generate(raw: Json, limits: Limits, record: Record) -> GenerateCall | LoadCall:
    body = parse_body(raw, wire.GenerateBody)
    record.keep_alive, writer = parse_keep_alive(body), GenerateWriter(record, body.model)
    if not (body.prompt or body.suffix or body.images):
        return _load_call(body, record, writer)
    if body.template:
        raise InvalidRequest(
            "`template` is not supported, since models here have Jinja templates.",
            "Write the whole prompt, and set `raw`.",
            param="template",
        )
    if body.raw or body.suffix:
        for name in ("images", *(("system", "context") if body.raw else ())):
            if getattr(body, name):
                cause = f"`{name}` cannot go with `{'raw' if body.raw else 'suffix'}`."
                raise InvalidRequest(cause, "Leave one out.", param=name)
        fields = raw_prompt_fields(body.prompt or "", body.suffix)
    else:
        writer.history = messages = _conversation(body, record)
        check_message_count(messages, limits, "context")
        fields = {"messages": messages}
    request = Request(**_settings(raw, body, record), **fields)
    return GenerateCall((request,), 1, body.stream is not False, writer)


def parse_keep_alive(body: wire.Body) -> float | None:
    """Parse seconds, or a duration such as "1h30m". A negative value means for ever."""
    if (given := body.keep_alive) in (None, ""):
        return None
    unsigned = given.strip().lstrip("+-") if isinstance(given, str) else abs(given or 0)
    try:
        seconds = Duration.parse(unsigned)
    except ValueError as error:
        raise InvalidRequest(f"`keep_alive`: {str(error)[:200]}.", param="keep_alive") from None
    return math.inf if seconds and str(given).strip().startswith("-") else float(seconds)


def _load_call(body: wire.Body, record: Record, writer: LineWriter) -> LoadCall:
    unload = record.keep_alive == 0
    reason = "unload" if unload else "load"
    return LoadCall(body.model or "", unload, lambda: writer.empty_reply(reason))


def _settings(raw: Json, body: wire.GenerationBody, record: Record) -> Json:
    options = body.options or wire.Options()
    # Ollama itself ignores an option that it does not know, so none of these is refused.
    given = raw.get("options") or {}
    for name in sorted(demanded(given) | SAMPLER_HINTS.intersection(given)):
        record.leave_out(name)
    thinking = parse_switch(body.think)
    effort = body.think if isinstance(body.think, str) and thinking is None else None
    return {
        "model": body.model or "",
        "sampling": _sampling(options),
        "max_tokens": output_cap(int(options.num_predict or 0)),
        "turned_off": turned_off(options.num_predict, options.stop, options.seed),
        "stop": stop_strings(options.stop),
        "response_format": _format(body.format),
        "thinking": thinking,
        "reasoning_effort": effort or None,
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
    }


def _sampling(options: wire.Options) -> Sampling:
    same = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
    given = {name: getattr(options, name) for name in same}
    given["repetition_penalty"] = 1.0 if options.repeat_penalty == 0 else options.repeat_penalty
    given["top_k"] = None if options.top_k is None else max(int(options.top_k), 0)
    given["seed"] = None if options.seed in (None, -1) else int(options.seed or 0)
    return parse_body(given, Sampling)


def _format(given: str | Json | None) -> JsonFormat | None:
    if isinstance(given, dict):
        return JsonFormat(given or {"type": "object"})
    if given and given != "json":
        cause = f"`format` cannot be {quote(given)}."
        raise InvalidRequest(cause, 'Send "json", or a JSON schema.', param="format")
    return JsonFormat({"type": "object"}) if given else None


def _conversation(body: wire.GenerateBody, record: Record) -> tuple[Message, ...]:
    earlier = decode_context(body.context) if body.context else []
    asked = _content(body.prompt, body.images, "images")
    if earlier is None:
        record.leave_out("context")
        earlier, asked = [], (Text(_LOST_CONTEXT), *asked)
    if any(has_lost_image(message) for message in earlier):
        record.leave_out("image")
    if body.system:
        others = (message for message in earlier if message.role != "system")
        earlier = [Message("system", (Text(body.system),)), *others]
    return (*earlier, Message("user", asked))


def _content(
    text: str | None, images: Sequence[str] | None, param: str
) -> tuple[Text | Media, ...]:
    pictures = (
        Media("image", link=data, param=param)
        if data.startswith("data:")
        else Media("image", base64=data, param=param)
        for data in images or ()
    )
    return (*pictures, Text(text or ""))


def _messages(given: Sequence[wire.Message]) -> Iterator[Message]:
    """Decode the messages. A tool result with no id is paired with the oldest call that fits."""
    unanswered: list[ToolUse] = []
    for index, item in enumerate(given):
        role = item.role.lower()
        content = _content(item.content, item.images or None, f"messages[{index}].images")
        if role == "tool":
            name, wanted = item.tool_name or None, item.tool_call_id or None
            fits = (c for c in unanswered if (c.id == wanted if wanted else name in (None, c.name)))
            if call := next(fits, None):
                unanswered.remove(call)
            yield Message("tool", (ToolResult(call.id if call else wanted or "", content),), name)
            continue
        parts: list[Part] = [Reasoning(item.thinking), *content] if item.thinking else [*content]
        unanswered = [
            _tool_use(call, f"call_{index}_{at}") for at, call in enumerate(item.tool_calls or ())
        ]
        yield Message(_ROLES.get(role, "user"), (*parts, *unanswered))


def _tool_use(call: wire.Call, default_id: str) -> ToolUse:
    arguments = arguments_text(call.function.arguments)
    return ToolUse(call.id or default_id, call.function.name, arguments)
