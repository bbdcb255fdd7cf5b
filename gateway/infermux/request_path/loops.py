"""Ending a loop in the reply of an engine that does not do so itself, such as a server."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from msgspec import structs

from infermux.core.events import Event, Finish, ReasoningDelta, Started, TextDelta, Usage
from infermux.core.request import Request
from infermux.runtime.repetition import LoopDetector


async def ending_loops(
    ask: Callable[[Request], AsyncGenerator[Event, None]],
    request: Request,
    count_prompt: Callable[[Request], Awaitable[int]],
) -> AsyncGenerator[Event, None]:
    """Yield the reply. If its thought loops, ask again for an answer with no thought.

    An engine reports no usage for a reply that is cut off, so each delta counts as one token.
    """
    spent, started = Usage(), Started()
    for is_retry in (False, True):
        detector, num_deltas, num_thought_deltas = LoopDetector(request), 0, 0
        async with aclosing(ask(request)) as events:
            async for event in events:
                if isinstance(event, Finish):
                    finish = event
                    continue
                yield event
                if isinstance(event, Started):
                    started = event
                elif not started.ends_loops and isinstance(event, TextDelta | ReasoningDelta):
                    in_thought = isinstance(event, ReasoningDelta)
                    num_deltas, num_thought_deltas = num_deltas + 1, num_thought_deltas + in_thought
                    if detector.feed(event.text, in_thought=in_thought):
                        usage = Usage(completion=num_deltas, reasoning=num_thought_deltas)
                        finish = Finish("length", usage, loop="ended")
                        break
            else:
                break
        has_room = request.max_tokens is None or request.max_tokens > num_deltas
        if is_retry or num_thought_deltas < num_deltas or not has_room:
            break
        spent, request = finish.usage, _without_thinking(request, started, num_deltas)
    if finish.loop and not finish.usage.prompt:
        spent += Usage(prompt=await count_prompt(request))
    if spent != Usage():
        loop = finish.loop or "thought_closed"
        finish = structs.replace(finish, usage=finish.usage + spent, loop=loop)
    yield finish


def _without_thinking(request: Request, started: Started, num_tokens_spent: int) -> Request:
    max_tokens = request.max_tokens and request.max_tokens - num_tokens_spent
    if started.limits_thinking:
        # A budget leaves the prompt as it is, and so it stays cached.
        return structs.replace(request, max_tokens=max_tokens, thinking_budget=0)
    return structs.replace(request, max_tokens=max_tokens, thinking=False, reasoning_effort=None)
