"""Keeping llama-server's requests within the one KV cache that its slots share.

When that overflows, the server fails every request that is running. So a request waits until its
prompt and the start of its reply fit. If replies outgrow that until the cache is full, the newest
is stopped, and goes on from where it was once there is room. So is one of low priority, for as long
as others are being served.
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

# A reply with no lower limit is first given this share of the cache.
_FIRST_SHARE = 8
# Replies are counted in chunks, which arrive late and may each be more than a token.
_LAG, _PER_CHUNK = 32, 1.125
# A low-priority reply that has been paused so long goes on beside the others.
_LONGEST_PAUSE = 30


class Preempted(Exception):
    """The reply must leave the cache for now."""

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks


@dataclass(eq=False)
class Claim:
    request: Request
    # Tokens: set aside for the reply, and in the prompt, which is counted only in company.
    reply: int
    resumable: bool
    prompt: int | None = None
    chunks: int = 0
    # True while it gives way to higher priorities.
    yields: bool = False

    @property
    def used(self) -> float:
        return (self.prompt or 0) + self.chunks * _PER_CHUNK + _LAG

    @property
    def size(self) -> float:
        return max((self.prompt or 0) + self.reply + _LAG, self.used)


class SharedCache:
    """`count` gives the length of a request's prompt."""

    def __init__(self, capacity: int, count: Callable[[Request], Awaitable[int]]) -> None:
        self._capacity, self._count = capacity, count
        self._claims: list[Claim] = []
        # They are fair, so a long prompt is not overtaken for ever.
        self._queue, self._low_queue = asyncio.Lock(), asyncio.Lock()
        # The requests above low priority, waiting or running.
        self._urgent = 0
        self._left = asyncio.Event()

    @contextlib.asynccontextmanager
    async def room_for(self, request: Request, least: int = 0) -> AsyncIterator[Claim]:
        """`least` is what the reply is known to need."""
        most = request.max_tokens or self._capacity
        # A grammar would start again from its beginning.
        grammar = request.response_format or request.extra.get("grammar")
        resumable = not (grammar or isinstance(request.prompt, tuple))
        first = max(self._capacity // _FIRST_SHARE, least) if resumable else most
        low = request.priority == "low"
        claim = Claim(request, min(most, first), resumable, yields=low)
        self._urgent += not low
        try:
            if low:
                await self._give_way(claim)
            async with self._low_queue if low else self._queue:
                while not await self._fits(claim):
                    await self._departure()
                self._claims.append(claim)
            yield claim
        finally:
            if claim in self._claims:
                self._claims.remove(claim)
            self._urgent -= not low
            self._left.set()

    async def _give_way(self, claim: Claim) -> None:
        try:
            async with asyncio.timeout(_LONGEST_PAUSE):
                while self._urgent:
                    await self._departure()
        except TimeoutError:
            claim.yields = False

    async def _departure(self) -> None:
        self._left.clear()
        await self._left.wait()

    async def _fits(self, claim: Claim) -> bool:
        while self._claims:
            everyone = *self._claims, claim
            if not (uncounted := [one for one in everyone if one.prompt is None]):
                return sum(one.size for one in everyone) <= self._capacity
            uncounted[0].prompt = await self._count(uncounted[0].request)
        return True

    def grew(self, claim: Claim) -> None:
        """Note a chunk of a reply. Raises `Preempted`."""
        claim.chunks += 1
        if claim.chunks + 1 >= (claim.request.max_tokens or self._capacity):
            # It has all its tokens, and would only be given one more.
            return
        # A tool call that had begun would be written again each time.
        if claim.yields and self._urgent and claim.resumable and not claim.request.tools:
            raise Preempted(claim.chunks)
        if len(self._claims) > 1 and sum(one.used for one in self._claims) > self._capacity:
            # The newest has the least to lose. One with no chunk yet may be waiting for a slot.
            running = [one for one in self._claims if one.resumable and one.chunks]
            if running[-1:] == [claim] and any(one.chunks > one.reply for one in running):
                raise Preempted(claim.chunks)


async def resumed(
    request: Request, attempt: Callable[[Request, int], AsyncGenerator[Event, None]]
) -> AsyncGenerator[Event, None]:
    """One reply, from as many attempts as it takes."""
    reasoning, text, written, started = list[str](), list[str](), 0, False
    rest, least = request, 0
    while True:
        before = written
        try:
            async with contextlib.aclosing(attempt(rest, least)) as events:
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
        except Preempted as stopped:
            least = max(least, 2 * stopped.chunks)
            rest = _continuation(request, "".join(reasoning), "".join(text), written)


def _continuation(request: Request, reasoning: str, text: str, written: int) -> Request:
    """A tool call is held back until it is whole, so one that had begun is written again."""
    if request.max_tokens:
        request = structs.replace(request, max_tokens=max(request.max_tokens - written, 1))
    if isinstance(request.prompt, str):
        return structs.replace(request, prompt=request.prompt + text)
    if not reasoning:
        return structs.replace(request, prefill=request.prefill + text)
    so_far = Message("assistant", (Reasoning(reasoning), Text(request.prefill + text)))
    extra = request.extra | {"continue_final_message": True, "add_generation_prompt": False}
    return structs.replace(request, messages=(*request.messages, so_far), prefill="", extra=extra)
