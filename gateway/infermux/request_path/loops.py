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
    """Yield the reply. If it loops in its thought or ends there, ask again for only an answer.

    An engine reports no usage for a reply that is cut off, so each delta counts as one token.
    """
    spent, started, has_looped = Usage(), Started(), False
    for is_retry in (False, True):
        detector, num_thought_deltas, num_other_deltas = LoopDetector(request), 0, 0
        async with aclosing(ask(request)) as events:
            async for event in events:
                if isinstance(event, Finish):
                    finish = event
                    continue
                yield event
                if isinstance(event, Started):
                    started = event
                elif not started.ends_loops:
                    in_thought = isinstance(event, ReasoningDelta)
                    num_thought_deltas += in_thought
                    num_other_deltas += not in_thought
                    text = event.text if isinstance(event, TextDelta | ReasoningDelta) else ""
                    if detector.feed(text, in_thought=in_thought):
                        count = num_thought_deltas + num_other_deltas
                        usage = Usage(completion=count, reasoning=num_thought_deltas)
                        finish, has_looped = Finish("length", usage, loop="ended"), True
                        break
        stopped = finish.reason == "stop" and not finish.stop_string and started.limits_thinking
        is_only_thought = num_thought_deltas and not num_other_deltas
        num_spent = finish.usage.completion
        has_room = request.max_tokens is None or request.max_tokens > num_spent
        if is_retry or not ((has_looped or stopped) and is_only_thought and has_room):
            break
        spent = Usage(completion=num_spent, reasoning=num_spent)
        request = _without_thinking(request, started, num_spent)
    if finish.loop and not finish.usage.prompt:
        spent += Usage(prompt=await count_prompt(request))
    if spent != Usage():
        loop = finish.loop or ("thought_closed" if has_looped else None)
        finish = structs.replace(finish, usage=finish.usage + spent, loop=loop)
    yield finish


def _without_thinking(request: Request, started: Started, num_tokens_spent: int) -> Request:
    max_tokens = request.max_tokens and request.max_tokens - num_tokens_spent
    if started.limits_thinking:
        # A budget leaves the prompt as it is, and so it stays cached.
        return structs.replace(request, max_tokens=max_tokens, thinking_budget=0)
    return structs.replace(request, max_tokens=max_tokens, thinking=False, reasoning_effort=None)
