"""Priorities, and preemption as a request sees it: it starts again, so no reply is altered."""

import time
from collections.abc import AsyncGenerator
from typing import TypeVar

from infermux.core.errors import InvalidRequest, did_you_mean, quote
from infermux.core.events import Started
from infermux.core.record import Caller, Record
from infermux.core.request import RANKS, Priority
from infermux.scheduling import messages
from infermux.scheduling.scheduler_loop import SchedulerLoop
from infermux.scheduling.state import Ticket

T = TypeVar("T")
PRIORITY_HEADER = "x-infermux-priority"
# Without a limit, a long reply might never fit between two turns of a busy agent.
MAX_RESTARTS = 3


def priority_of(caller: Caller, asked: str) -> Priority:
    """Return the priority that a request's header asks for, capped by its key's ceiling."""
    if not asked:
        return caller.priority
    for priority in RANKS:
        if priority == asked.strip().lower():
            return min(priority, caller.ceiling, key=RANKS.__getitem__)
    raise InvalidRequest(f"`{PRIORITY_HEADER}` cannot be {quote(asked)}.", did_you_mean("", RANKS))


def side_request_priority(caller: Caller) -> Priority:
    """Any client can claim to send a side request, so it may overtake no other key's requests."""
    return caller.priority if caller.has_rivals or caller.priority == "low" else "high"


async def held_back(
    items: AsyncGenerator[T, None], ticket: Ticket, scheduler_loop: SchedulerLoop, record: Record
) -> AsyncGenerator[T, None]:
    """Buffer `items` until a stream's first content, or a whole reply's end, and then yield them.

    While it is buffering, this may raise `Preempted`.
    """
    held, first_token = [], None
    async with scheduler_loop.until_preempted(ticket):
        async for item in items:
            held.append(item)
            if not isinstance(item, Started):
                first_token = first_token or time.monotonic()
                if record.streamed:
                    break
    scheduler_loop.send(messages.Committed(ticket))
    if first_token and isinstance(held[0], Started):
        record.produced_token(first_token)
    for item in held:
        yield item
    async for item in items:
        yield item
