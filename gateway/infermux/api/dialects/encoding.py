"""Helpers that the dialects' writers share."""

from collections.abc import Sequence

import msgspec

from infermux.api.dialects import Json
from infermux.core.events import Event, ReasoningDelta, TextDelta, ToolCall


class BaseWriter:
    """Defaults for a `Writer` whose stream has no opening or closing event."""

    def begin(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        return b""


def join_text(events: Sequence[Event]) -> TextDelta:
    deltas = [event for event in events if isinstance(event, TextDelta)]
    logprobs = tuple(item for delta in deltas for item in delta.logprobs)
    return TextDelta("".join(delta.text for delta in deltas), logprobs)


def join_reasoning(events: Sequence[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, ReasoningDelta))


def arguments_object(call: ToolCall) -> Json:
    """Parse a call's arguments, for an API whose clients accept only a JSON object.

    Anything else is wrapped in an object, so that the tool rejects it and the model can retry.
    """
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=Json)
    except (ValueError, RecursionError):
        return {"arguments": call.arguments}
