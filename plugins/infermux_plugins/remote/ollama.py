"""Ollama's native API. Its OpenAI routes truncate a long prompt, and take no context length."""

import asyncio
import base64
import contextlib
import re
import secrets
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from infermux.sdk import (
    EngineFailed,
    Event,
    Finish,
    InfermuxError,
    InvalidRequest,
    Logprob,
    Media,
    Message,
    Reasoning,
    ReasoningDelta,
    Request,
    Started,
    Text,
    TextDelta,
    ToolCall,
    ToolResult,
    ToolUse,
    Upstream,
    Usage,
    request_body,
)

# The context length to ask for, if neither the config nor the Modelfile gives one.
_DEFAULT_CONTEXT_TOKENS = 32_768
_LOOKUP_SECONDS = 5
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "none": "low"}


class OllamaModelInfo(Struct):
    """What /api/show says of a model."""

    capabilities: list[str]
    model_info: dict[str, Any]
    parameters: str = ""

    @property
    def architecture(self) -> str:
        return str(self.model_info.get("general.architecture"))

    @property
    def max_context(self) -> int:
        """The trained context length. Ollama silently lowers a larger `num_ctx` to this."""
        trained = self.model_info.get(f"{self.architecture}.context_length")
        return trained if isinstance(trained, int) and trained > 0 else 2**31

    @property
    def context(self) -> int:
        own = re.search(r"^num_ctx +(\d{1,9})$", self.parameters, re.MULTILINE)
        return min(int(own[1]) if own else _DEFAULT_CONTEXT_TOKENS, self.max_context)


class _Function(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Token(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: list["_Token"] | None = None


class _Message(Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Line(Struct):
    message: _Message | None = None
    response: str = ""
    logprobs: list[_Token] | None = None
    error: Any = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0


async def describe_model(server: Upstream, card: dict[str, Any]) -> OllamaModelInfo | None:
    """Ask /api/show about a model. Returns None unless the server is Ollama."""
    # Other servers imitate /api/show, but give their own name as the owner.
    owner = card.get("owned_by")
    if owner != "library" and f"{owner}/" not in card["id"]:
        return None
    with contextlib.suppress(InfermuxError, TimeoutError, ValueError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            answer = await server.call("POST", f"{_root(server)}/api/show", {"model": card["id"]})
        return msgspec.json.decode(answer, type=OllamaModelInfo)
    return None


def _root(server: Upstream) -> str:
    return server.base_url.removesuffix("/v1")


async def generate(
    server: Upstream, info: OllamaModelInfo, request: Request
) -> AsyncGenerator[Event, None]:
    route = "chat" if request.prompt is None else "generate"
    body, calls, started = _body(server, info, request), list[_Call](), False
    async with contextlib.aclosing(
        server.lines(f"{_root(server)}/api/{route}", body, request.relay)
    ) as lines:
        async for data in lines:
            try:
                line = msgspec.json.decode(data, type=_Line)
            except ValueError as error:
                raise EngineFailed(f"Ollama sent a line that cannot be read ({error}).") from None
            if line.error:
                raise server.error(500, data)
            if not started:
                started = True
                yield Started()
            message = line.message or _Message(line.response)
            if message.thinking:
                yield ReasoningDelta(message.thinking)
            if message.content:
                yield TextDelta(message.content, tuple(map(_logprob, line.logprobs or ())))
            calls += message.tool_calls or ()
            if line.done:
                for call in calls if request.tool_choice.parallel else calls[:1]:
                    arguments = msgspec.json.encode(call.function.arguments or {}).decode()
                    call_id = call.id or f"call_{secrets.token_hex(12)}"
                    yield ToolCall(call_id, call.function.name, arguments)
                usage = Usage(line.prompt_eval_count, line.eval_count)
                cut = line.done_reason == "length"
                yield Finish("length" if cut else "tool_calls" if calls else "stop", usage)
                return


def _body(server: Upstream, info: OllamaModelInfo, request: Request) -> dict[str, Any]:
    if request.tool_choice.mode == "required":
        raise InvalidRequest("Ollama cannot be made to call a tool.", param="tool_choice")
    if isinstance(request.prompt, tuple):
        raise InvalidRequest("Ollama takes no token ids.", "Send text.", param="prompt")
    options = msgspec.to_builtins(request.sampling)
    if penalty := options.pop("repetition_penalty", None):
        options["repeat_penalty"] = penalty
    # Ollama reads sampling settings only from `options`, and ignores unknown names there.
    given = request.extra.get("options")
    options = (
        request.extra | (given if isinstance(given, dict) else {}) | options | {"options": None}
    )
    options |= {"num_predict": request.max_tokens, "stop": request.stop or None}
    options["num_ctx"] = min(server.context or info.context, info.max_context)
    body = request.extra | {
        "model": server.model,
        "options": {name: value for name, value in options.items() if value is not None},
        # Otherwise Ollama drops the oldest tokens when a prompt or a reply fills the context.
        "truncate": False,
        "shift": False,
        "format": request.response_format.schema if request.response_format else None,
        "logprobs": request.logprobs is not None,
        "top_logprobs": request.logprobs or 0,
    }
    if request.prompt is not None:
        return body | {"prompt": request.prompt, "raw": True}
    messages = list(_messages(request.messages))
    if request.prefill:
        messages.append({"role": "assistant", "content": request.prefill})
    tools = request_body(request, "").get("tools") if request.tool_choice.mode != "none" else None
    return body | {"messages": messages, "tools": tools, "think": _think(info, request)}


def _think(info: OllamaModelInfo, request: Request) -> bool | str | None:
    """Return the value of `think`, which Ollama refuses for a model that cannot think."""
    effort = "none" if request.thinking is False else request.reasoning_effort
    if "thinking" not in info.capabilities or not (effort or request.thinking):
        return None
    # Only gpt-oss has levels, and it cannot turn thinking off.
    if effort and info.architecture.replace("-", "") == "gptoss":
        return _EFFORTS.get(effort, "high")
    return effort != "none"


def _messages(messages: tuple[Message, ...]) -> Iterator[dict[str, Any]]:
    names: dict[str, str] = {}
    for message in messages:
        uses = [part for part in message.parts if isinstance(part, ToolUse)]
        results = [part for part in message.parts if isinstance(part, ToolResult)]
        names |= {use.id: use.name for use in uses}
        for result in results:
            about = {"tool_call_id": result.call_id, "tool_name": names.get(result.call_id)}
            yield {"role": "tool", **_content(result.parts), **about}
        if len(results) < len(message.parts) or not results:
            calls = [{"id": use.id, "function": _function(use)} for use in uses]
            thought = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
            own = {"thinking": thought, "tool_calls": calls}
            yield {"role": message.role, **_content(message.parts), **own}


def _content(parts: tuple[object, ...]) -> dict[str, Any]:
    images = [base64.b64encode(part.data).decode() for part in parts if isinstance(part, Media)]
    return {"content": "\n".join(p.text for p in parts if isinstance(p, Text)), "images": images}


def _function(use: ToolUse) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(use.arguments or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        arguments = {"arguments": use.arguments}
    return {"name": use.name, "arguments": arguments}


def _logprob(token: _Token) -> Logprob:
    raw = bytes(value & 0xFF for value in token.bytes) if token.bytes else token.token.encode()
    return Logprob(raw, token.logprob, tuple(map(_logprob, token.top_logprobs or ())))
