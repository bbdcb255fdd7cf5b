"""Checks that every dialect makes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from infermux.core.errors import InvalidRequest, did_you_mean, quote
from infermux.core.extras import ENGINE_DEMANDS
from infermux.core.limits import Limits
from infermux.core.request import Infill, Media, Message, Sampling, Text, Tool, ToolChoice

# Claude Code begins its system prompt with a line that differs on every request.
_CACHE_BUSTER = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
_LINK = re.compile(r" {0,64}[A-Za-z]{1,16}:")
_SWITCHES = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}


def check_length(messages: Sequence[object], limits: Limits, param: str) -> None:
    if len(messages) > limits.messages:
        raise InvalidRequest(
            f"The request has more than {limits.messages} messages.",
            "Send fewer, or raise `limits.messages`.",
            param=param,
        )


def output_cap(tokens: int | None) -> int | None:
    return min(tokens, 2**31 - 1) if tokens and tokens > 0 else None


def turned_off(cap: float | None, stop: object = None, seed: float | None = None) -> frozenset[str]:
    """For `Request.turned_off`: a negative cap, an empty list of stops, and the seed -1."""
    settings = {"max_tokens": (cap or 0) < 0, "stop": stop == [], "seed": seed == -1}
    return frozenset(name for name, is_off in settings.items() if is_off)


def sampling_of(body: Sampling) -> Sampling:
    """A body's sampling settings, without its other fields."""
    return Sampling(**{name: getattr(body, name) for name in Sampling.__struct_fields__})


def switch(given: object) -> bool | None:
    """A hint, so a value that is neither on nor off is ignored."""
    return _SWITCHES.get(str(given).strip().lower())


def refuse_any(raw: dict[str, Any], remedies: Mapping[str, str]) -> None:
    """These fields would change the reply, and nothing here can do what they ask."""
    for name in filter(raw.get, remedies):
        raise InvalidRequest(f"`{name}` is not supported.", remedies[name], param=name)


def engine_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """For `Request.extra`, in a dialect whose other unknown fields are no engine's."""
    return {name: value for name, value in raw.items() if name in ENGINE_DEMANDS}


def checked_choice(
    mode: Literal["auto", "none", "required"],
    name: str | None,
    parallel: bool,
    tools: Sequence[Tool],
) -> ToolChoice:
    names = [tool.name for tool in tools]
    if mode == "required" and (not names or name not in (None, *names)):
        wanted = "a tool" if name is None else quote(name)
        raise InvalidRequest(
            f"`tool_choice` requires {wanted}, which `tools` does not have.",
            did_you_mean(name or "", names) or "Add it to `tools`.",
            param="tool_choice",
        )
    return ToolChoice(mode, name, parallel)


def without_cache_busters(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages, less what is known to change a prompt's start on every turn."""
    first, *rest = messages
    head = first.parts[0] if first.role == "system" and first.parts else None
    if not (isinstance(head, Text) and (found := _CACHE_BUSTER.match(head.text))):
        return (first, *rest)
    left = head.text[found.end() :]
    parts = (*([Text(left)] if left else ()), *first.parts[1:])
    return (Message("system", parts, first.name), *rest) if parts or not rest else (*rest,)


def split_prefill(messages: tuple[Message, ...]) -> tuple[tuple[Message, ...], str]:
    """The conversation, and the text of a last assistant message that is to be continued."""
    *earlier, last = messages
    texts = [part.text for part in last.parts if isinstance(part, Text)]
    if earlier and last.role == "assistant" and len(texts) == len(last.parts):
        return tuple(earlier), "\n".join(texts)
    return messages, ""


def prompted(prompt: str | tuple[int, ...], suffix: str | None) -> dict[str, Any]:
    """The fields of a raw request, which with a suffix fills in the middle."""
    if not suffix:
        return {"prompt": prompt}
    if not isinstance(prompt, str):
        raise InvalidRequest("`suffix` cannot go with token ids.", "Send text.", param="suffix")
    return {"prompt": "", "infill": Infill(prompt, suffix)}


def attached(content: str, name: str | None, param: str) -> Media:
    """A file. Clients put a link, a data URL or bare base64 in the same field."""
    link, encoded = (content, None) if _LINK.match(content) else (None, content)
    return Media("document", link=link, base64=encoded, param=param, name=name or "")
