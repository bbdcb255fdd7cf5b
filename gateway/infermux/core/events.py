"""What an engine yields: `Started`, then any content, then one `Finish`.

`index` is the choice that an event belongs to. Engines leave it at 0, and the gateway sets it.
"""

import operator
import secrets
from typing import Literal

from msgspec import Struct, structs

from infermux.core.web_search import SearchFault, SearchResult

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
# What was done about a reply that fell into repetition.
LoopOutcome = Literal["thought_closed", "ended"]


class Usage(Struct, frozen=True):
    """Token counts. `cached` are part of `prompt`, and `reasoning` of `completion`."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    reasoning: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, structs.astuple(self), structs.astuple(other)))


class Logprob(Struct, frozen=True):
    """A token, as bytes because it may be part of a character, and its top alternatives."""

    token: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


class Started(Struct, frozen=True, tag="started"):
    """The prompt was accepted. An error before this event is sent with its own HTTP status."""

    index: int = 0
    # The parts of the request that were ignored, for the `x-infermux-left-out` header.
    left_out: tuple[str, ...] = ()
    # True if the engine keeps to `Request.thinking_budget`. If not, a client that set one is told.
    limits_thinking: bool = False
    # True if the engine itself ends a reply that loops. If not, the gateway does.
    ends_loops: bool = False
    # The prompt's length, if it is known by now. It is counted for a reply that is cancelled.
    prompt_tokens: int = 0


class TextDelta(Struct, frozen=True, tag="text"):
    text: str
    logprobs: tuple[Logprob, ...] = ()
    index: int = 0


class ReasoningDelta(Struct, frozen=True, tag="reasoning"):
    text: str
    index: int = 0


class ToolCall(Struct, frozen=True, tag="tool_call"):
    """A complete call. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str
    index: int = 0


class GenerationStats(Struct, frozen=True):
    """How snapshots, speculative decoding and idle time sped up a reply."""

    # Where the prompt's KV cache came from, if it was restored.
    restored: Literal["memory", "disk"] | None = None
    # Tokens that speculative decoding drafted, and how many of those were accepted.
    drafted: int = 0
    accepted: int = 0
    # Cached tokens of the prompt that were prefilled ahead of it, while the model was idle.
    prefilled_ahead: int = 0


class Finish(Struct, frozen=True, tag="finish"):
    reason: FinishReason
    usage: Usage = Usage()
    stop_string: str | None = None
    index: int = 0
    shortcuts: GenerationStats | None = None
    loop: LoopOutcome | None = None


class SearchBegan(Struct, frozen=True, tag="search_began"):
    """The gateway is running a search for a request's `web_search` tool. No engine yields this."""

    id: str
    query: str
    index: int = 0


class SearchEnded(Struct, frozen=True, tag="search_ended"):
    """The event that follows each `SearchBegan`."""

    id: str
    query: str
    results: tuple[SearchResult, ...] = ()
    fault: SearchFault | None = None
    index: int = 0


Event = Started | TextDelta | ReasoningDelta | ToolCall | SearchBegan | SearchEnded | Finish


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
