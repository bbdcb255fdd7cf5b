"""The waiting requests, kept so that a step costs the same however many there are."""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter

from infermux.scheduling.state import Ticket

Lane = list[Ticket]
_ARRIVAL, _PLACE = attrgetter("arrived"), attrgetter("place")


class Queue:
    """Requests that differ in little but their arrival share a lane, oldest first."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        self._keys: dict[Ticket, Hashable] = {}
        self._places = itertools.count()

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._keys)

    def __contains__(self, ticket: object) -> bool:
        return ticket in self._keys

    def add(self, ticket: Ticket) -> None:
        alone = ticket.promoted or ticket.since is not None
        key = self._keys[ticket] = ticket if alone else _likeness(ticket)
        ticket.place = next(self._places)
        self.lanes.setdefault(key, []).append(ticket)

    def discard(self, ticket: Ticket) -> None:
        if (key := self._keys.pop(ticket, None)) is None:
            return
        lane = self.lanes[key]
        del lane[at := _position(lane, ticket)]
        if not lane:
            del self.lanes[key]
        elif at < len(lane):
            # So that the same instances go on draining.
            lane[at].plan = ticket.plan or lane[at].plan
            lane[at].sent_back = max(ticket.sent_back, lane[at].sent_back)

    def ahead_of(self, newest: Ticket) -> Counter[bytes | None]:
        """How many requests of each key are waiting at its priority or above."""
        counts = Counter({newest.key: -1})
        for lane in self.lanes.values():
            if lane[0].rank >= newest.rank:
                counts[lane[0].key] += len(lane)
        return counts


class Walk:
    """One pass over a queue, by priority and then oldest first.

    Those behind a request that must wait would fare the same, and are passed over, unless they
    arrived after its horizon: a moment at which a grace period or a back-off ends. One that has
    just arrived is always looked at.
    """

    def __init__(
        self, queue: Queue, horizon: Callable[[Ticket], float], newest: Ticket | None
    ) -> None:
        self._horizon = horizon
        self._next: list[tuple[tuple[int, bool, float, bool, int], Ticket, Lane]] = []
        self._due: set[Ticket] = set()
        self._waiting: dict[Ticket, Lane] = {}
        self._lane: Lane = []
        for lane in queue.lanes.values():
            self._visit(lane, 0)
            if lane[-1] is newest:
                self._visit(lane, len(lane) - 1)
        self._newest = newest

    def __iter__(self) -> Iterator[Ticket]:
        while self._next:
            _, ticket, lane = heapq.heappop(self._next)
            self._lane, at = lane, _position(lane, ticket)
            yield ticket
            if ticket not in self._waiting:
                self._visit(lane, at)

    def waits(self, ticket: Ticket) -> int:
        """Note that the current one stays in the queue. Gives how many it stands for."""
        self._waiting[ticket] = lane = self._lane
        at = _position(lane, ticket)
        return 0 if at and ticket is self._newest else self._skip(ticket, lane) - at

    def review(self) -> None:
        """Call this when there may be new horizons."""
        for ticket, lane in self._waiting.items():
            self._skip(ticket, lane)

    def _skip(self, ticket: Ticket, lane: Lane) -> int:
        horizon = math.inf if lane[-1] is ticket else self._horizon(ticket)
        self._visit(lane, at := bisect.bisect_right(lane, horizon, key=_ARRIVAL))
        return at

    def _visit(self, lane: Lane, at: int) -> None:
        if at < len(lane) and (ticket := lane[at]) not in self._due:
            self._due.add(ticket)
            # Windows' clock is coarse, so one that was preempted may tie with later ones.
            since = max(ticket.arrived if ticket.since is None else ticket.since, ticket.sent_back)
            order = -ticket.rank, not ticket.promoted, since, ticket.since is None, ticket.place
            heapq.heappush(self._next, (order, ticket, lane))


def _likeness(ticket: Ticket) -> Hashable:
    """Its rank and key; and for each variant, about how long it is, and if that is its home."""
    return (
        ticket.rank,
        ticket.key,
        *(
            (
                variant,
                _roughly(tokens),
                not variant.spec.devices and ticket.conversation in variant.conversations,
            )
            for variant, tokens in ticket.candidates
        ),
    )


def _roughly(tokens: int) -> int:
    """Rounded down by under an eighth, so never across a window of the usual sizes."""
    unit = max(tokens.bit_length() - 4, 0)
    return tokens >> unit << unit


def _position(lane: Lane, ticket: Ticket) -> int:
    return bisect.bisect_left(lane, ticket.place, key=_PLACE)
