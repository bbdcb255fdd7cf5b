"""Why a conversation's prompt was prefilled again. Only hashes of prompts are kept."""

import time
from collections import deque

import msgspec
from msgspec import Struct

from infermux.core.record import Record
from infermux.core.request import Request

_MAX_CONVERSATIONS = 64
_MAX_MISSES = 100
# What comes before the messages in a fingerprint.
_HEADS = ("the thinking or template settings", "the tools")
# A miss is worth noting if this share of the last turn's prompt was not cached.
_MIN_LOST_SHARE = 0.1
# KV caches work in blocks, so a loss this small is no miss.
_SLACK_TOKENS = 64
# The messages that a turn adds: a reply, and a few results.
_MESSAGES_PER_TURN = 4


class Miss(Struct):
    request: str
    time: float
    model: str
    cause: str
    prompt: int
    cached: int


class _Prompt(Struct):
    owner: tuple[str, bytes]
    fingerprint: tuple[int, ...]
    prompt: int


def fingerprint(request: Request) -> tuple[int, ...]:
    if not request.messages:
        return ()
    settings = request.template_kwargs, request.thinking, request.reasoning_effort
    shown = [tool for tool in request.tools if not tool.deferred]
    heads = (hash(msgspec.json.encode(value)) for value in (settings, shown))
    return (*heads, *map(hash, request.messages))


class Misses:
    def __init__(self) -> None:
        self.recent: deque[Miss] = deque(maxlen=_MAX_MISSES)
        self._prompts: deque[_Prompt] = deque(maxlen=_MAX_CONVERSATIONS)

    def note(self, record: Record) -> str | None:
        """Remember a prompt. If much of its last turn was prefilled again, return the cause."""
        usage = record.usage
        if not (record.fingerprint and usage.prompt):
            return None
        prompt = _Prompt((record.model, record.caller.identity), record.fingerprint, usage.prompt)
        if earlier := self._previous_turn(prompt):
            self._prompts.remove(earlier)
        self._prompts.appendleft(prompt)
        lost = earlier.prompt - usage.cached if earlier else 0
        if not earlier or lost <= max(_MIN_LOST_SHARE * earlier.prompt, _SLACK_TOKENS):
            return None
        cause = _cause(earlier.fingerprint, prompt.fingerprint)
        miss = Miss(record.id, time.time(), record.model, cause, usage.prompt, usage.cached)
        self.recent.appendleft(miss)
        return cause

    def _previous_turn(self, prompt: _Prompt) -> _Prompt | None:
        """Find an earlier prompt that is shorter or equal, with half of its messages still here."""
        ours = prompt.fingerprint
        others = [other for other in self._prompts if other.owner == prompt.owner]
        # Most turns only add to the last one, which is quick to see.
        if begun := [o for o in others if o.fingerprint == ours[: len(o.fingerprint)]]:
            longest = max(begun, key=lambda other: len(other.fingerprint))
            if len(longest.fingerprint) >= len(ours) - _MESSAGES_PER_TURN:
                return longest
        messages = set(ours[len(_HEADS) :])
        best, most = None, 0
        for other in others:
            if len(other.fingerprint) < len(ours) or other.fingerprint == ours:
                theirs = other.fingerprint[len(_HEADS) :]
                shared = len(messages.intersection(theirs))
                if shared > most and 2 * shared >= len(theirs):
                    best, most = other, shared
        return best


def _cause(before: tuple[int, ...], after: tuple[int, ...]) -> str:
    for at, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            return f"{_HEADS[at] if at < len(_HEADS) else f'message {at - len(_HEADS)}'} changed"
    return "nothing changed, but the engine no longer held it, or the template rewrote it"
