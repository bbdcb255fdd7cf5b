"""OpenAI's request bodies to `Request`s."""

from infermux.api.dialects import Json
from infermux.api.dialects.chat import wire
from infermux.api.dialects.chat.encode import ChatWriter, TextWriter
from infermux.api.dialects.chat.normalize import normalize
from infermux.api.dialects.decoding import (
    arguments_text,
    check_message_count,
    check_tool_choice,
    document_part,
    output_cap,
    parse_switch,
    raw_prompt_fields,
    refuse_any,
    sampling_of,
    split_prefill,
    stop_strings,
    strip_billing_header,
    thinking_budget,
    turned_off,
)
from infermux.api.dialects.normalize import left_out_note, parse_leniently
from infermux.core.dialect import GenerateCall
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
    Sampling,
    Text,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)

# OpenAI's default for /v1/completions, where a base model would otherwise run to the window's end.
_DEFAULT_MAX_TOKENS = 16
REFUSED = {
    "functions": "Use `tools`.",
    "function_call": "Use `tool_choice`.",
    "audio": "Replies are text.",
    "moderation": "Leave it out.",
}


def decode_chat(raw: Json, limits: Limits, record: Record) -> GenerateCall:
    body = parse_leniently(raw, wire.ChatBody, lambda: normalize(raw, record))
    check_message_count(body.messages, limits, "messages")
    refuse_any(raw, REFUSED)
    if raw.get("web_search_options") is not None:
        record.leave_out("web_search")
    tools, choice = _tool_choice(body, parse_tools(body.tools or [], record))
    kwargs = body.chat_template_kwargs or {}
    messages = strip_billing_header(
        _message(item, index, record) for index, item in enumerate(body.messages)
    )
    messages, prefill = split_prefill(messages) if body.continue_final_message else (messages, "")
    named = ((name, parse_switch(kwargs.get(name))) for name in ("enable_thinking", "thinking"))
    switches = {name: value for name, value in named if value is not None}
    preferred = body.max_completion_tokens
    cap = output_cap(preferred) or body.max_tokens or _n_predict(body) or preferred
    request = Request(
        **_settings(body, raw),
        messages=messages,
        prefill=prefill,
        tools=tools,
        tool_choice=choice,
        max_tokens=output_cap(cap),
        turned_off=turned_off(cap, body.stop),
        logprobs=(body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None,
        thinking=next(iter(switches.values()), parse_switch(body.enable_thinking)),
        thinking_budget=thinking_budget(raw),
        reasoning_effort=body.reasoning_effort,
        template_kwargs={key: value for key, value in kwargs.items() if key not in switches},
    )
    n = _num_choices(body, 1, limits)
    writer = ChatWriter(record, n, _wants_usage(body), request.logprobs is not None)
    return GenerateCall((request,), n, bool(body.stream), writer)


def decode_completion(raw: Json, limits: Limits, record: Record) -> GenerateCall:
    body = parse_leniently(raw, wire.CompletionBody)
    prompts = parse_prompts(body.prompt, "prompt")
    n = _num_choices(body, len(prompts), limits)
    echoes = [prompt for prompt in prompts if isinstance(prompt, str)] if body.echo else []
    if (body.best_of or 1) > n:
        raise InvalidRequest("`best_of` is not supported.", "Leave it out.", param="best_of")
    if body.echo and (body.logprobs is not None or len(echoes) < len(prompts)):
        cause = "`echo` is not supported with `logprobs` or token ids."
        raise InvalidRequest(cause, "Leave it out.", param="echo")
    asked_for = _n_predict(body) if body.max_tokens is None else body.max_tokens
    common = _settings(body, raw)
    common["turned_off"] = turned_off(asked_for, body.stop)
    common["max_tokens"] = _DEFAULT_MAX_TOKENS if asked_for is None else output_cap(asked_for)
    requests = tuple(
        Request(**common, **raw_prompt_fields(prompt, body.suffix), logprobs=body.logprobs)
        for prompt in prompts
    )
    writer = TextWriter(record, n * len(prompts), _wants_usage(body), body.logprobs is not None)
    writer.echoes = [echo for echo in echoes for _ in range(n)]
    return GenerateCall(requests, n, bool(body.stream), writer)


def _n_predict(body: wire.GenerationBody) -> int | None:
    """Read llama-server's -2 (until the window is full) as -1 (no cap)."""
    return body.n_predict and max(body.n_predict, -1)


def _settings(body: wire.GenerationBody, raw: Json) -> Json:
    """Return the `Request` fields that chat and plain completions share."""
    try:
        bias = {int(token): value for token, value in (body.logit_bias or {}).items()}
    except ValueError:
        raise InvalidRequest(
            "`logit_bias` has a key that is not a number.", "Use token ids.", param="logit_bias"
        ) from None
    extra = {key: value for key, value in raw.items() if key not in body.__struct_fields__}
    if raw.get("continue_final_message"):
        extra.pop("add_generation_prompt", None)
    schema, wanted = body.json_schema or body.guided_json, extra.get("structured_outputs")
    if isinstance(wanted, dict) and wanted.keys() == {"json"} and isinstance(wanted["json"], dict):
        schema = extra.pop("structured_outputs")["json"]
    schema = {"type": "object"} if body.json_schema == {} else schema
    sampling = sampling_of(body)
    if body.repeat_penalty:
        sampling = sampling.over(Sampling(repetition_penalty=body.repeat_penalty))
    return {
        "model": body.model or "",
        "sampling": sampling,
        "stop": stop_strings(body.stop),
        "logit_bias": bias,
        "response_format": JsonFormat(schema) if schema else _response_format(body.response_format),
        "extra": extra,
    }


def _wants_usage(body: wire.GenerationBody) -> bool:
    return bool(body.stream_options and body.stream_options.include_usage)


def _num_choices(body: wire.GenerationBody, prompts: int, limits: Limits) -> int:
    n = body.n or 1
    if n * prompts > limits.choices:
        raise InvalidRequest(
            f"The request asks for more than {limits.choices} choices.",
            "Ask for fewer, or raise `limits.choices`.",
            param="n",
        )
    return n


def parse_prompts(given: wire.Prompts, param: str) -> list[str | tuple[int, ...]]:
    """Parse one prompt or a list of prompts, each of them text or token ids."""
    if isinstance(given, str):
        return [given]
    ids = tuple(item for item in given if isinstance(item, int))
    if len(ids) == len(given):
        return [ids]
    if ids:
        raise InvalidRequest(
            f"`{param}` mixes token ids with other items.", "Send one or the other.", param=param
        )
    return [p if isinstance(p, str) else tuple(p) for p in given if not isinstance(p, int)]


def _response_format(given: wire.ResponseFormat | None) -> JsonFormat | None:
    if given is None or given.type == "text":
        return None
    named = given.json_schema or wire.JsonSchema()
    schema = given.schema if named.schema is None else named.schema
    if schema is None and given.type == "json_schema":
        raise InvalidRequest(
            "`response_format` has no schema.",
            'Put it in {"json_schema": {"name": ..., "schema": ...}}.',
            param="response_format",
        )
    return JsonFormat(
        {"type": "object"} if schema is None else schema, named.name, bool(named.strict)
    )


def parse_tools(given: list[wire.ToolSpec], record: Record) -> tuple[Tool, ...]:
    tools = []
    for index, spec in enumerate(given):
        if function := spec.function:
            description, parameters = function.description or "", function.parameters or {}
            tools.append(Tool(function.name, description, parameters, bool(function.strict)))
        elif spec.type in ("function", "custom"):
            raise InvalidRequest(
                f"`tools[{index}]` has no `function`.",
                'Send {"type": "function", "function": {"name": ...}}.',
                param=f"tools[{index}]",
            )
        else:
            record.leave_out(spec.type)
    return tuple(tools)


def _tool_choice(
    body: wire.ChatBody, tools: tuple[Tool, ...]
) -> tuple[tuple[Tool, ...], ToolChoice]:
    parallel, chosen = body.parallel_tool_calls is not False, body.tool_choice or "auto"
    if isinstance(chosen, str):
        return tools, check_tool_choice(chosen, None, parallel, tools)
    if allowed := chosen.allowed_tools:
        names = {one.function.name for one in allowed.tools if one.function}
        tools = tuple(tool for tool in tools if tool.name in names)
        return tools, check_tool_choice(allowed.mode, None, parallel, tools)
    if not chosen.function:
        remedy = 'Send {"type": "function", "function": {"name": ...}}.'
        raise InvalidRequest("`tool_choice` names no function.", remedy, param="tool_choice")
    return tools, check_tool_choice("required", chosen.function.name, parallel, tools)


def _message(given: wire.ChatMessage, index: int, record: Record) -> Message:
    content: tuple[Text | Media, ...]
    if isinstance(given.content, str):
        content = (Text(given.content),)
    else:
        content = tuple(_part(part, f"messages[{index}]") for part in given.content or ())
    if given.refusal:
        content += (Text(given.refusal),)
    if given.audio:
        content += (Text(left_out_note({"type": "audio", "audio": given.audio}, record)),)
    if given.function_call:
        given.tool_calls = [*(given.tool_calls or ()), wire.InputToolCall(given.function_call)]
    if given.role == "tool":
        return Message("tool", (ToolResult(given.tool_call_id or "", content),), given.name)
    role = "system" if given.role == "developer" else given.role
    reasoning = given.reasoning_content or given.reasoning
    parts: list[Part] = [Reasoning(reasoning), *content] if reasoning else [*content]
    for call in given.tool_calls or ():
        arguments = arguments_text(call.function.arguments)
        parts.append(ToolUse(call.id or "", call.function.name, arguments))
    return Message(role, tuple(parts), given.name)


def _part(part: wire.ContentPart, param: str) -> Text | Media:
    match part:
        case wire.TextPart():
            return Text(part.text)
        case wire.RefusalPart():
            return Text(part.refusal)
        case wire.ImagePart(image_url=link):
            return Media("image", link=link if isinstance(link, str) else link.url, param=param)
        case wire.AudioUrlPart(audio_url=link):
            return Media("audio", link=link if isinstance(link, str) else link.url, param=param)
        case wire.AudioPart(input_audio=audio):
            return Media("audio", base64=audio.data, param=param)
        case wire.VideoPart(video_url=link):
            return Media("video", link=link if isinstance(link, str) else link.url, param=param)
        case wire.FilePart(file=file):
            return document_part(file.content, file.filename, param)
