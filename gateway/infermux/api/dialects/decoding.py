"""Checks and conversions that the dialects' decoders share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.normalize import parse_leniently
from infermux.core.errors import InvalidRequest, did_you_mean, quote
from infermux.core.extras import ENGINE_DEMANDS, SAMPLER_HINTS, THINKING_BUDGET_FIELDS
from infermux.core.limits import Limits
from infermux.core.request import (
    Infill,
    Media,
    Message,
    Sampling,
    Text,
    ThinkingBudget,
    Tool,
    ToolChoice,
)

# Claude Code begins its system prompt with a line that differs on every request.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
_LINK = re.compile(r" {0,64}[A-Za-z]{1,16}:")
_SWITCHES = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
_ThinkingBudgets = msgspec.defstruct(
    "_ThinkingBudgets", [(name, ThinkingBudget | None, None) for name in THINKING_BUDGET_FIELDS]
)


def check_message_count(messages: Sequence[object], limits: Limits, param: str) -> None:
    if len(messages) > limits.messages:
        raise InvalidRequest(
            f"The request has more than {limits.messages} messages.",
            "Send fewer, or raise `limits.messages`.",
            param=param,
        )


def output_cap(tokens: int | None) -> int | None:
    """Return a `Request.max_tokens`. A client's 0 or negative number sets no cap."""
    return min(tokens, 2**31 - 1) if tokens and tokens > 0 else None


def turned_off(cap: float | None, stop: object = None, seed: float | None = None) -> frozenset[str]:
    """Name the settings that are turned off by a negative cap, `stop: []` or the seed -1."""
    settings = {"max_tokens": (cap or 0) < 0, "stop": stop == [], "seed": seed == -1}
    return frozenset(name for name, is_off in settings.items() if is_off)


def stop_strings(given: str | list[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [given] if isinstance(given, str) else given or ()))


def arguments_text(given: str | Json | None) -> str:
    """Return an earlier tool call's arguments as text. Some clients send an object."""
    arguments = given or {}
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def sampling_of(body: Sampling) -> Sampling:
    """Copy a body's sampling settings, without its other fields."""
    return Sampling(**{name: getattr(body, name) for name in Sampling.__struct_fields__})


def parse_switch(given: object) -> bool | None:
    """Parse an on/off hint. Any other value gives None, since a hint never fails a request."""
    return _SWITCHES.get(str(given).strip().lower())


def refuse_any(raw: Json, remedies: Mapping[str, str]) -> None:
    """Raise if the request sets an unsupported field. `remedies` has the advice for each."""
    for name in filter(raw.get, remedies):
        raise InvalidRequest(f"`{name}` is not supported.", remedies[name], param=name)


def thinking_budget(raw: Json) -> int | None:
    """Read a budget under any of its names. It stays in `raw`, for a remote to get as it came."""
    if not (given := {name: raw[name] for name in THINKING_BUDGET_FIELDS if name in raw}):
        return None
    budgets = msgspec.structs.astuple(parse_leniently(given, _ThinkingBudgets))
    return next((budget for budget in budgets if budget is not None), None)


def engine_fields(raw: Json) -> Json:
    """Pick the engines' own fields for `Request.extra`, and drop all other unknown fields."""
    return {name: raw[name] for name in raw if name in ENGINE_DEMANDS or name in SAMPLER_HINTS}


def check_tool_choice(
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


def strip_billing_header(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Remove Claude Code's billing line, which would make every request miss the prompt cache."""
    first, *rest = messages
    head = first.parts[0] if first.role == "system" and first.parts else None
    if not (isinstance(head, Text) and (found := _BILLING_HEADER.match(head.text))):
        return (first, *rest)
    remainder = head.text[found.end() :]
    parts = (Text(remainder), *first.parts[1:]) if remainder else first.parts[1:]
    return (Message("system", parts, first.name), *rest) if parts or not rest else (*rest,)


def split_prefill(messages: tuple[Message, ...]) -> tuple[tuple[Message, ...], str]:
    """Split off a final assistant message that has only text, for the model to continue."""
    *earlier, last = messages
    texts = [part.text for part in last.parts if isinstance(part, Text)]
    if earlier and last.role == "assistant" and len(texts) == len(last.parts):
        return tuple(earlier), "\n".join(texts)
    return messages, ""


def raw_prompt_fields(prompt: str | tuple[int, ...], suffix: str | None) -> Json:
    """Return the `Request` fields of a raw completion, or of fill-in-the-middle with a suffix."""
    if not suffix:
        return {"prompt": prompt}
    if not isinstance(prompt, str):
        raise InvalidRequest("`suffix` cannot go with token ids.", "Send text.", param="suffix")
    return {"prompt": "", "infill": Infill(prompt, suffix)}


def document_part(content: str, name: str | None, param: str) -> Media:
    """Wrap an attached file. `content` may be a link, a data URL or bare base64."""
    link, encoded = (content, None) if _LINK.match(content) else (None, content)
    return Media("document", link=link, base64=encoded, param=param, name=name or "")
