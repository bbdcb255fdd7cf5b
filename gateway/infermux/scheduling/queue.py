"""The waiting requests, stored so that a step's cost does not grow with their number."""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter

from infermux.scheduling.state import Ticket

Lane = list[Ticket]
_ARRIVAL = attrgetter("arrived")
_PLACE = attrgetter("place")


class Queue:
    """Requests that would be scheduled alike share a lane, oldest first."""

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
        key = self._keys[ticket] = ticket if alone else _lane_key(ticket)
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
            # The next ticket inherits the plan, so that the same victims go on draining.
            lane[at].plan = ticket.plan or lane[at].plan
            lane[at].sent_back = max(ticket.sent_back, lane[at].sent_back)

    def ahead_of(self, newest: Ticket) -> Counter[bytes | None]:
        """Count each key's other requests that are waiting at `newest`'s priority or above."""
        counts = Counter({newest.key: -1})
        for lane in self.lanes.values():
            if lane[0].rank >= newest.rank:
                counts[lane[0].key] += len(lane)
        return counts


class Walk:
    """One pass over a queue, by priority and then oldest first.

    When a request must wait, the later ones in its lane would too, so they are skipped up to its
    horizon: the time at which a grace period or a backoff ends. The request that has just arrived
    is never skipped.
    """

    def __init__(
        self, queue: Queue, horizon: Callable[[Ticket], float], newest: Ticket | None
    ) -> None:
        self._horizon = horizon
        self._heap: list[tuple[tuple[int, bool, float, bool, int], Ticket, Lane]] = []
        self._pushed: set[Ticket] = set()
        self._waiting: dict[Ticket, Lane] = {}
        self._lane: Lane = []
        for lane in queue.lanes.values():
            self._push(lane, 0)
            if lane[-1] is newest:
                self._push(lane, len(lane) - 1)
        self._newest = newest

    def __iter__(self) -> Iterator[Ticket]:
        while self._heap:
            _, ticket, lane = heapq.heappop(self._heap)
            self._lane, at = lane, _position(lane, ticket)
            yield ticket
            if ticket not in self._waiting:
                self._push(lane, at)

    def mark_waiting(self, ticket: Ticket) -> int:
        """Record that the current ticket must wait. Returns 1 + the number skipped behind it.

        Returns 0 for a new arrival that is not first in its lane.
        """
        self._waiting[ticket] = lane = self._lane
        at = _position(lane, ticket)
        return 0 if at and ticket is self._newest else self._skip(ticket, lane) - at

    def update_horizons(self) -> None:
        """Recompute which tickets are skipped, after a new plan may have moved the horizons."""
        for ticket, lane in self._waiting.items():
            self._skip(ticket, lane)

    def _skip(self, ticket: Ticket, lane: Lane) -> int:
        horizon = math.inf if lane[-1] is ticket else self._horizon(ticket)
        self._push(lane, at := bisect.bisect_right(lane, horizon, key=_ARRIVAL))
        return at

    def _push(self, lane: Lane, at: int) -> None:
        if at < len(lane) and (ticket := lane[at]) not in self._pushed:
            self._pushed.add(ticket)
            # Windows' clock is coarse, so a preempted ticket may tie with later ones. It goes
            # first.
            since = max(ticket.arrived if ticket.since is None else ticket.since, ticket.sent_back)
            order = -ticket.rank, not ticket.promoted, since, ticket.since is None, ticket.place
            heapq.heappush(self._heap, (order, ticket, lane))


def _lane_key(ticket: Ticket) -> Hashable:
    """The priority, the API key and, per variant, the rough prompt length and remote affinity."""
    return (
        ticket.rank,
        ticket.key,
        *(
            (
                variant,
                _round_down(tokens),
                not variant.spec.devices and ticket.conversation in variant.conversations,
            )
            for variant, tokens in ticket.candidates
        ),
    )


def _round_down(tokens: int) -> int:
    """Round down by under an eighth, which never crosses a context size of the usual kind."""
    unit = max(tokens.bit_length() - 4, 0)
    return tokens >> unit << unit


def _position(lane: Lane, ticket: Ticket) -> int:
    return bisect.bisect_left(lane, ticket.place, key=_PLACE)
