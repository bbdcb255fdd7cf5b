"""Converting a `Request` to the JSON body that an OpenAI-style server takes."""

import base64
from collections.abc import Iterable
from typing import Any

import msgspec

from infermux.core.request import (
    Media,
    Message,
    Reasoning,
    Request,
    Text,
    ToolResult,
    ToolUse,
    tool_definition,
)
from infermux.core.thinking import THOUGHT_MARKER_TOKENS, TRAILING_OFF

# Servers refuse a reasoning effort that they don't know, and a hint must never fail a request.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium"} | dict.fromkeys(
    ("high", "xhigh", "max"), "high"
)


def request_body(request: Request, model: str) -> dict[str, Any]:
    """Build a streaming request's body, with no `max_tokens` and no setting that was left unset."""
    body: dict[str, Any] = {
        **request.extra,
        **msgspec.to_builtins(request.sampling),
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    optional = {
        "stop": request.stop,
        "logit_bias": request.logit_bias,
        "reasoning_effort": _EFFORTS.get(request.reasoning_effort or ""),
        "chat_template_kwargs": _thinking(request) | request.template_kwargs,
    }
    body |= {key: value for key, value in optional.items() if value}
    if stop_tokens := request.stop_tokens:
        # vLLM stops at a token's id. llama-server stops at its text, if the token is preserved.
        body |= {"stop_token_ids": [*stop_tokens], "preserved_tokens": [*stop_tokens.values()]}
        body["stop"] = [*request.stop, *stop_tokens.values()]
    if wanted := request.response_format:
        schema = {"name": wanted.name, "schema": wanted.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.prompt is not None:
        body["prompt"] = request.prompt
        if request.logprobs is not None:
            body["logprobs"] = max(request.logprobs, 1)  # llama-server reads 0 as none
        return body
    body["messages"] = [item for message in request.messages for item in _messages(message)]
    if request.prefill:
        body["messages"].append({"role": "assistant", "content": request.prefill})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": max(request.logprobs, 1)}
    if request.tools:
        choice = request.tool_choice
        # Not every server can force a tool by name, but all of them take a list of one.
        tools = [tool for tool in request.tools if choice.name in (None, tool.name)]
        body |= {"tools": [tool_definition(tool) for tool in tools], "tool_choice": choice.mode}
        if not choice.parallel:
            body["parallel_tool_calls"] = False
    return body


def llama_server_budget(request: Request, limit: int | None, template: str) -> dict[str, Any]:
    """Return the fields that make llama-server close a thought by the reply's token `limit`."""
    if request.thinking_budget is None and _thinking(request).get("thinking") is False:
        return {}
    if limit is None:
        # The server would take -1 to mean its own setting.
        return {"reasoning_budget_tokens": 2**31 - 1} if request.thinking_budget else {}
    message = request.extra.get("reasoning_budget_message", TRAILING_OFF + "\n")
    tokens = max(limit - THOUGHT_MARKER_TOKENS, 0)
    fields: dict[str, Any] = {
        "reasoning_budget_tokens": tokens,
        "reasoning_budget_message": message,
    }
    # The server finds the tags only in a template that renders past thoughts, which SmolLM3's does
    # not. It prefers its own to these. Under a schema, they could be closed inside the JSON.
    if "<think>" in template and not request.response_format:
        fields["reasoning_budget_start_tag"] = "<think>"
        fields["reasoning_budget_end_tags"] = ["</think>"]
    return fields


def _thinking(request: Request) -> dict[str, bool]:
    """Return the template variables that turn thinking on or off. Templates use either name."""
    wanted = request.thinking
    if wanted is None and request.reasoning_effort in ("none", *_EFFORTS):
        wanted = request.reasoning_effort != "none"
    return {} if wanted is None else {"enable_thinking": wanted, "thinking": wanted}


def _messages(message: Message) -> list[dict[str, Any]]:
    if len(message.parts) == 1 and isinstance(only := message.parts[0], Text) and not message.name:
        return [{"role": message.role, "content": only.text}]
    results: list[dict[str, Any]] = []
    content: list[Text | Media] = []
    item: dict[str, Any] = {"role": message.role}
    for part in message.parts:
        match part:
            case Text() | Media():
                content.append(part)
            case Reasoning():
                item["reasoning_content"] = item.get("reasoning_content", "") + part.text
            case ToolUse():
                function = {"name": part.name, "arguments": part.arguments}
                call = {"id": part.id, "type": "function", "function": function}
                item.setdefault("tool_calls", []).append(call)
            case ToolResult():
                result = {"tool_call_id": part.call_id, "content": _content(part.parts)}
                results.append({"role": "tool", **result})
    if results and not content:
        return results
    if message.name:
        item["name"] = message.name
    return [*results, item | {"content": _content(content)}]


def _content(parts: Iterable[Text | Media]) -> str | list[dict[str, Any]]:
    items = [_part(part) for part in parts]
    if all(item["type"] == "text" for item in items):
        return "\n".join(item["text"] for item in items)
    return items


def _part(part: Text | Media) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    data = base64.b64encode(part.data).decode()
    if part.modality == "image":
        return {"type": "image_url", "image_url": {"url": f"data:{part.mime};base64,{data}"}}
    audio = {"data": data, "format": part.mime.rpartition("/")[2]}
    return {"type": "input_audio", "input_audio": audio}
