"""Whose turn it is: promotions, the room left to low priority, and who must step aside."""

import math

from infermux.scheduling.queue import Queue
from infermux.scheduling.state import HIGH, LOW, NORMAL, Instance, Plan, Ticket

# After so many have overtaken a request on its own instance, it goes next.
_OVERTAKERS = 8


class Turns:
    """Keeps the lower priorities from starving, by promoting their oldest request now and then.

    Promoting all that have waited long would put a whole batch job in front of a person.
    """

    def __init__(self) -> None:
        self.patience = 30.0
        # The leases that are of each rank by right, and when the last one above low ended.
        self._leases = [0] * (HIGH + 1)
        self._last_wanted = -math.inf
        # The highest rank that is waiting or at work.
        self._top = LOW
        # By rank: its oldest request, since when that has been passed over, and by how many.
        self._held: dict[int, tuple[Ticket, float, int]] = {}
        # By the rank that it had: the promoted request that has yet to end.
        self._promoted: dict[int, Ticket] = {}

    def review(self, oldest: dict[int, Ticket], now: float, grace: float) -> float:
        """Note each rank's oldest request that is still waiting. Gives when one is next due."""
        if not (oldest or self._held):
            return math.inf
        lately = NORMAL if now < self._last_wanted + grace else LOW
        waiting = (rank for rank, ticket in oldest.items() if not ticket.promoted)
        self._top = max(lately, *waiting, *(r for r, n in enumerate(self._leases) if n), LOW)
        self._held = {
            rank: held if (held := self._held.get(rank)) and held[0] is ticket else (ticket, now, 0)
            for rank, ticket in oldest.items()
            if rank < self._top and (rank not in self._promoted or ticket.promoted)
        }
        return min((since + self.patience for _, since, _ in self._held.values()), default=math.inf)

    def granted(self, ticket: Ticket, instance: Instance) -> None:
        self._leases[ticket.rank] += not ticket.promoted
        instance.by_rank[ticket.rank] += 1
        instance.holders[ticket] = None
        for rank, (other, since, count) in self._held.items():
            if rank < ticket.rank and any(v is instance.variant for v, _ in other.candidates):
                self._held[rank] = other, since, count + 1

    def left(self, ticket: Ticket, instance: Instance, now: float) -> None:
        self._leases[ticket.rank] -= not ticket.promoted
        instance.by_rank[ticket.rank] -= 1
        del instance.holders[ticket]
        if ticket.rank > LOW and not ticket.promoted:
            instance.last_wanted = self._last_wanted = now

    def ended(self, ticket: Ticket) -> None:
        if ticket.promoted:
            self._promoted = {
                r: other for r, other in self._promoted.items() if other is not ticket
            }

    def promote(self, waiting: Queue, now: float) -> None:
        """One that is due goes next, and will not be preempted."""
        for rank, (ticket, since, count) in list(self._held.items()):
            if ticket in waiting and (now >= since + self.patience or count >= _OVERTAKERS):
                waiting.discard(ticket)
                del self._held[rank]
                self._promoted.setdefault(rank, ticket)
                ticket.rank, ticket.preemptible, ticket.promoted = self._top, False, True
                waiting.add(ticket)


def has_room(instance: Instance, ticket: Ticket) -> bool:
    """Low priority leaves a slot free, and keeps only one for itself beside other work."""
    if ticket.rank > LOW:
        return True
    low, width = instance.by_rank[LOW], _width(instance)
    if low == instance.leases:
        return low < max(width - 1, 1)
    return not low and instance.leases < width


def _width(instance: Instance) -> int:
    spec = instance.variant.spec
    return min(spec.slots, spec.parallel or spec.slots)


def outranked(instance: Instance, ticket: Ticket) -> bool:
    return any(instance.by_rank[ticket.rank + 1 :])


def wanted_until(plan: Plan, ticket: Ticket, grace: float) -> float:
    """Until when its victims are kept for higher priorities. An agent pauses between turns."""
    staying = [victim for victim in plan.victims if not victim.leaving]
    if any(outranked(victim, ticket) for victim in staying):
        return math.inf
    lately = (victim.last_wanted + grace for victim in staying if ticket.rank < NORMAL)
    return max(lately, default=-math.inf)


def in_the_way(instance: Instance, waiting: int) -> list[Ticket]:
    """The newest low leases whose slots are needed, when so many others are waiting for one."""
    short = instance.leases + waiting - _width(instance)
    short -= sum(holder.preempted for holder in instance.holders)
    return preemptible(instance)[: max(short, 0)]


def preemptible(instance: Instance) -> list[Ticket]:
    """Newest first."""
    return [t for t in reversed(instance.holders) if t.preemptible and not t.preempted]
