"""Recognising the short requests that an agent makes beside its conversation.

These are titles and permission checks. Agents give them 15 to 90 seconds, however slow the model.
"""

import re

from litestar.types import Scope
from msgspec import structs

from infermux.api.http.body import header
from infermux.core.request import Request, Text

_HEADERS = {
    b"x-claude-code-request-class": re.compile(r"^auxiliary$"),
    b"x-openai-subagent": re.compile(r"^guardian$"),
    b"x-codex-turn-metadata": re.compile(r'"thread_source": ?"(guardian_review|thread_title)"'),
}
# How opencode, OpenClaw and Hermes, which send no such header, begin the system prompt.
_SYSTEM_PROMPTS = (
    "You are a title generator",
    "You are OpenClaw's exec safety reviewer",
    "You are a security reviewer for an AI coding agent",
    "Generate a short, descriptive title",
)


def is_side_request(scope: Scope, request: Request) -> bool:
    if request.web_search or not request.messages:
        return False
    first = request.messages[0]
    opening = first.parts[0] if first.role == "system" and first.parts else None
    if isinstance(opening, Text) and opening.text.startswith(_SYSTEM_PROMPTS):
        return True
    present = (name for name, _ in scope["headers"] if name in _HEADERS)
    return any(_HEADERS[name].search(header(scope, name)) for name in present)


def as_side_request(request: Request) -> Request:
    """Mark the request, and turn thinking off unless it has a setting for that."""
    has_setting = request.reasoning_effort or request.thinking_budget is not None
    thinking = request.thinking if has_setting else bool(request.thinking)
    return structs.replace(request, is_side_request=True, thinking=thinking)
