"""Priority rules: preventing starvation, limiting low priority's slots, and preemption."""

import math
from dataclasses import dataclass

from infermux.scheduling.queue import Queue
from infermux.scheduling.state import HIGH, LOW, NORMAL, Instance, Plan, Ticket

# A request is promoted once this many of a higher priority have overtaken it on its own model.
_MAX_OVERTAKES = 8


@dataclass(slots=True)
class _PassedOver:
    ticket: Ticket
    since: float
    overtakes: int = 0


class StarvationGuard:
    """Keeps lower priorities from starving, by promoting the oldest request of each in turn.

    Promoting every request that has waited long would put a whole batch job ahead of a person.
    """

    def __init__(self) -> None:
        # Seconds that a request may be passed over before it is promoted.
        self.patience = 30.0
        # The number of leases of each rank, not counting promoted ones.
        self._leases = [0] * (HIGH + 1)
        # When the last request above low priority ended.
        self._last_wanted = -math.inf
        # The highest rank that is waiting or running.
        self._top_rank = LOW
        # The oldest waiting request of each rank below the top.
        self._passed_over: dict[int, _PassedOver] = {}
        # The promoted requests that have not ended, by their original rank.
        self._promoted: dict[int, Ticket] = {}

    def track(self, oldest: dict[int, Ticket], now: float, grace: float) -> float:
        """Record each rank's oldest waiting request. Returns when the next promotion is due."""
        if not (oldest or self._passed_over):
            return math.inf
        recent = NORMAL if now < self._last_wanted + grace else LOW
        waiting = (rank for rank, ticket in oldest.items() if not ticket.promoted)
        running = (rank for rank, count in enumerate(self._leases) if count)
        self._top_rank = max([recent, *waiting, *running])
        before, self._passed_over = self._passed_over, {}
        for rank, ticket in oldest.items():
            if rank < self._top_rank and (rank not in self._promoted or ticket.promoted):
                unchanged = rank in before and before[rank].ticket is ticket
                self._passed_over[rank] = before[rank] if unchanged else _PassedOver(ticket, now)
        earliest = min((entry.since for entry in self._passed_over.values()), default=math.inf)
        return earliest + self.patience

    def granted(self, ticket: Ticket, instance: Instance) -> None:
        self._leases[ticket.rank] += not ticket.promoted
        instance.by_rank[ticket.rank] += 1
        instance.holders[ticket] = None
        for rank, entry in self._passed_over.items():
            if rank < ticket.rank and instance.variant in dict(entry.ticket.candidates):
                entry.overtakes += 1

    def left(self, ticket: Ticket, instance: Instance, now: float) -> None:
        self._leases[ticket.rank] -= not ticket.promoted
        instance.by_rank[ticket.rank] -= 1
        del instance.holders[ticket]
        if ticket.rank > LOW and not ticket.promoted:
            instance.last_wanted = self._last_wanted = now

    def ended(self, ticket: Ticket) -> None:
        if ticket.promoted:
            self._promoted = {rank: t for rank, t in self._promoted.items() if t is not ticket}

    def promote(self, waiting: Queue, now: float) -> None:
        """Move each request that is due to the front of the queue. It will not be preempted."""
        for rank, entry in list(self._passed_over.items()):
            ticket = entry.ticket
            due = now >= entry.since + self.patience or entry.overtakes >= _MAX_OVERTAKES
            if due and ticket in waiting:
                waiting.discard(ticket)
                del self._passed_over[rank]
                self._promoted.setdefault(rank, ticket)
                ticket.rank, ticket.preemptible, ticket.promoted = self._top_rank, False, True
                waiting.add(ticket)


def allows_slot(instance: Instance, ticket: Ticket) -> bool:
    """Whether the ticket's priority allows it a slot.

    Low priority leaves one slot free, and gets only one slot beside higher-priority requests.
    """
    if ticket.rank > LOW:
        return True
    low, slots = instance.by_rank[LOW], _parallel_slots(instance)
    if low == instance.leases:
        return low < max(slots - 1, 1)
    return not low and instance.leases < slots


def _parallel_slots(instance: Instance) -> int:
    spec = instance.variant.spec
    return min(spec.slots, spec.parallel or spec.slots)


def wanted_until(plan: Plan, ticket: Ticket, grace: float) -> float:
    """The time until which the plan's victims are kept for requests that outrank `ticket`.

    Low priority also waits out the grace period, because an agent pauses between its turns.
    """
    staying = [victim for victim in plan.victims if not victim.leaving]
    if any(any(victim.by_rank[ticket.rank + 1 :]) for victim in staying):
        return math.inf
    recent = (victim.last_wanted + grace for victim in staying if ticket.rank < NORMAL)
    return max(recent, default=-math.inf)


def leases_to_preempt(instance: Instance, waiting: int) -> list[Ticket]:
    """The leases to preempt so that `waiting` requests of a higher priority get slots."""
    short = instance.leases + waiting - _parallel_slots(instance)
    short -= sum(holder.preempted for holder in instance.holders)
    return preemptible(instance)[: max(short, 0)]


def preemptible(instance: Instance) -> list[Ticket]:
    """The leases that can still be preempted, newest first."""
    return [t for t in reversed(instance.holders) if t.preemptible and not t.preempted]
