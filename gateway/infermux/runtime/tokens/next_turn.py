"""Predicting how a conversation's next prompt begins, from the request and its reply."""

from collections.abc import Sequence

from msgspec import structs

from infermux.core.events import Event, ReasoningDelta, TextDelta, ToolCall
from infermux.core.prefixes import common_prefix
from infermux.core.request import Message, Part, Reasoning, Request, Text, ToolUse
from infermux.prompting.prompt import Prompter


def predict_next_prompt(prompter: Prompter, request: Request, reply: Sequence[Event]) -> list[int]:
    """Return the tokens that the next prompt is sure to begin with, if there is one. Blocks."""
    thought = "".join(event.text for event in reply if isinstance(event, ReasoningDelta))
    text = request.prefill + "".join(e.text for e in reply if isinstance(e, TextDelta))
    calls = [ToolUse(e.id, e.name, e.arguments) for e in reply if isinstance(e, ToolCall)]

    def followed_by(*parts: Part) -> list[int]:
        messages = (*request.messages, Message("assistant", parts))
        return prompter.start_of_next_turn(structs.replace(request, messages=messages, prefill=""))

    said: list[Part] = [Text(text), *calls] if text else [*calls]
    returns_thoughts = _returns_thoughts(request.messages) if thought else False
    if returns_thoughts is False:
        return followed_by(*said)
    with_thought = followed_by(Reasoning(thought), *said)
    if returns_thoughts:
        return with_thought
    return with_thought[: common_prefix(with_thought, followed_by(*said))]


def _returns_thoughts(messages: Sequence[Message]) -> bool | None:
    """Whether the client sends a reply's reasoning back, or None if its history does not show."""
    turns = [message for message in messages if message.role == "assistant"]
    if any(isinstance(part, Reasoning) for turn in turns for part in turn.parts):
        return True
    # Some clients keep reasoning only within a tool loop, so only a loop shows that one keeps none.
    in_tool_loop = turns and any(isinstance(part, ToolUse) for part in turns[-1].parts)
    return False if in_tool_loop else None
