"""Keeping llama-server's requests within the one KV cache that its slots share.

When the cache overflows, the server fails every running request. So a request waits until its
prompt and the start of its reply fit. If replies then grow until the cache is full, the newest is
paused, and resumes once there is room. A low-priority reply is also paused while others are served.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from msgspec import structs

from infermux.sdk import (
    Event,
    Finish,
    Message,
    Reasoning,
    ReasoningDelta,
    Request,
    Started,
    Text,
    TextDelta,
    Usage,
)

# A reply first reserves the cache's size divided by this, or its `max_tokens` if that is less.
_FIRST_RESERVATION_DIVISOR = 8
# Replies are counted in chunks, which arrive late and may each be more than a token.
_LAG_TOKENS = 32
_TOKENS_PER_CHUNK = 1.125
# After a pause this long, a low-priority reply runs alongside the others.
_MAX_PAUSE_SECONDS = 30


class ReplyPaused(Exception):
    """Raised to stop a reply and free its share of the cache. `with_resumption` continues it."""

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks


@dataclass(eq=False)
class Claim:
    """One request's share of the cache."""

    request: Request
    reserved_reply_tokens: int
    resumable: bool
    # Counted only once another request wants the cache too.
    prompt_tokens: int | None = None
    chunks: int = 0
    # True while the request can be paused for those of higher priority.
    yields: bool = False

    @property
    def used(self) -> float:
        return (self.prompt_tokens or 0) + self.chunks * _TOKENS_PER_CHUNK + _LAG_TOKENS

    @property
    def size(self) -> float:
        return max((self.prompt_tokens or 0) + self.reserved_reply_tokens + _LAG_TOKENS, self.used)


class SharedCache:
    """Admits requests to a cache of `capacity` tokens. `count` counts a prompt's tokens."""

    def __init__(self, capacity: int, count: Callable[[Request], Awaitable[int]]) -> None:
        self._capacity, self._count = capacity, count
        self._claims: list[Claim] = []
        # Locks are first come, first served, so a long prompt is not overtaken for ever.
        self._queue, self._low_queue = asyncio.Lock(), asyncio.Lock()
        # The number of requests above low priority, waiting or running.
        self._urgent = 0
        self._request_left = asyncio.Event()

    @contextlib.asynccontextmanager
    async def room_for(self, request: Request, min_tokens: int = 0) -> AsyncIterator[Claim]:
        """Wait for room, and hold it. `min_tokens` is what the reply is known to need."""
        max_tokens = request.max_tokens or self._capacity
        # A reply with a grammar cannot resume, since the grammar would restart.
        grammar = request.response_format or request.extra.get("grammar")
        resumable = not (grammar or isinstance(request.prompt, tuple))
        first = (
            max(self._capacity // _FIRST_RESERVATION_DIVISOR, min_tokens)
            if resumable
            else max_tokens
        )
        low = request.priority == "low"
        claim = Claim(request, min(max_tokens, first), resumable, yields=low)
        self._urgent += not low
        try:
            if low:
                await self._wait_for_urgent_requests(claim)
            async with self._low_queue if low else self._queue:
                while not await self._fits(claim):
                    await self._until_a_request_leaves()
                self._claims.append(claim)
            yield claim
        finally:
            if claim in self._claims:
                self._claims.remove(claim)
            self._urgent -= not low
            self._request_left.set()

    async def _wait_for_urgent_requests(self, claim: Claim) -> None:
        try:
            async with asyncio.timeout(_MAX_PAUSE_SECONDS):
                while self._urgent:
                    await self._until_a_request_leaves()
        except TimeoutError:
            claim.yields = False

    async def _until_a_request_leaves(self) -> None:
        self._request_left.clear()
        await self._request_left.wait()

    async def _fits(self, claim: Claim) -> bool:
        while self._claims:
            everyone = *self._claims, claim
            if not (uncounted := [one for one in everyone if one.prompt_tokens is None]):
                return sum(one.size for one in everyone) <= self._capacity
            uncounted[0].prompt_tokens = await self._count(uncounted[0].request)
        return True

    def count_chunk(self, claim: Claim) -> None:
        """Count one chunk of a reply. Raises `ReplyPaused` if the reply must give up its room."""
        claim.chunks += 1
        if claim.chunks + 1 >= (claim.request.max_tokens or self._capacity):
            # The reply is complete, and resuming it would add a token beyond its limit.
            return
        # A request with tools is not paused for priority: a partial call would restart each time.
        if claim.yields and self._urgent and claim.resumable and not claim.request.tools:
            raise ReplyPaused(claim.chunks)
        if len(self._claims) > 1 and sum(one.used for one in self._claims) > self._capacity:
            # The newest reply loses least. A claim with no chunk yet may be waiting for a slot.
            running = [one for one in self._claims if one.resumable and one.chunks]
            if running[-1:] == [claim] and any(
                one.chunks > one.reserved_reply_tokens for one in running
            ):
                raise ReplyPaused(claim.chunks)


async def with_resumption(
    request: Request, attempt: Callable[[Request, int], AsyncGenerator[Event, None]]
) -> AsyncGenerator[Event, None]:
    """Yield one reply's events, calling `attempt` again for the rest after each pause."""
    reasoning, text, written, started = list[str](), list[str](), 0, False
    rest, min_tokens = request, 0
    while True:
        before = written
        try:
            async with contextlib.aclosing(attempt(rest, min_tokens)) as events:
                async for event in events:
                    if isinstance(event, TextDelta | ReasoningDelta):
                        (text if isinstance(event, TextDelta) else reasoning).append(event.text)
                        written += 1
                    elif isinstance(event, Finish) and before:
                        prompt, usage = max(event.usage.prompt - before, 0), event.usage
                        whole = Usage(prompt, usage.completion + before, min(usage.cached, prompt))
                        event = structs.replace(event, usage=whole)
                    if not (started and isinstance(event, Started)):
                        started = True
                        yield event
            return
        except ReplyPaused as stopped:
            min_tokens = max(min_tokens, 2 * stopped.chunks)
            rest = _continuation(request, "".join(reasoning), "".join(text), written)


def _continuation(request: Request, reasoning: str, text: str, written: int) -> Request:
    """Build the request that continues a paused reply. A partial tool call is generated again."""
    if request.max_tokens:
        request = structs.replace(request, max_tokens=max(request.max_tokens - written, 1))
    if isinstance(request.prompt, str):
        return structs.replace(request, prompt=request.prompt + text)
    if not reasoning:
        return structs.replace(request, prefill=request.prefill + text)
    so_far = Message("assistant", (Reasoning(reasoning), Text(request.prefill + text)))
    extra = request.extra | {"continue_final_message": True, "add_generation_prompt": False}
    return structs.replace(request, messages=(*request.messages, so_far), prefill="", extra=extra)
