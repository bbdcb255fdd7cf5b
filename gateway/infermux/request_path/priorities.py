"""A low-priority request's side of being preempted. It starts again, so no reply is altered."""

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
HEADER = "x-infermux-priority"
# A long reply might otherwise never fit between two of an agent's turns.
MOST_RESTARTS = 3


def priority_of(caller: Caller, asked: str) -> Priority:
    """What a request's header asks for, within its key's ceiling."""
    if not asked:
        return caller.priority
    for priority in RANKS:
        if priority == asked.strip().lower():
            return min(priority, caller.ceiling, key=RANKS.__getitem__)
    raise InvalidRequest(f"`{HEADER}` cannot be {quote(asked)}.", did_you_mean("", RANKS))


async def held_back(
    items: AsyncGenerator[T, None], ticket: Ticket, scheduler_loop: SchedulerLoop, record: Record
) -> AsyncGenerator[T, None]:
    """`items`, once the client must have them: a stream's at its first content, or else all.

    Until then this may raise `Preempted`.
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
    if held and isinstance(held[0], Started):
        record.first_token = record.first_token or first_token
    for item in held:
        yield item
    async for item in items:
        yield item
