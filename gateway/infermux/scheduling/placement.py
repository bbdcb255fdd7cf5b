"""Chooses an instance's devices, and what to evict for it."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from infermux.core.devices import CPU
from infermux.scheduling.ledger import Ledger, Room, Tier
from infermux.scheduling.sizing import Layout, claims_on, combined_room
from infermux.scheduling.state import LOW, Instance, Plan, ScheduledVariant, Ticket

T = TypeVar("T")
_Cost = tuple[tuple[int, float], int, bool, int, int, int, int]
_EVICTION_ORDER = attrgetter("eviction_order")
_NO_VICTIM = (-1, 0.0)
# Placement treats this context as enough. A longer prompt moves the model to a larger card.
_ENOUGH_CONTEXT = 8192
# Cards that are sold as one size differ a little, so this share of the largest counts as large.
_SAME_SIZE_SHARE = 0.95


class _Candidate(NamedTuple):
    # A lower bound on the `eviction_order` of the costliest victim.
    min_victim: tuple[int, float]
    rooms: Sequence[Room]
    context: int | None
    size: int


class Promises:
    """The memory and victims promised to older requests in one pass. Newer ones get the rest."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.plans: dict[ScheduledVariant, Plan] = {}
        # The promised bytes by pool, beyond those that the victims will free.
        self.incoming: dict[str, int] = {}
        # Each victim or sleeper in a plan, with the `queued` time of the request that needs it.
        self.taken: dict[Instance, float] = {}
        # Each victim, with the rank of that request.
        self.ranks: dict[Instance, int] = {}

    def add(self, plan: Plan, ticket: Ticket) -> None:
        self.plans[plan.variant] = plan
        self.ranks |= dict.fromkeys(plan.victims, ticket.rank)
        for name, size in plan.claims.items():
            freed = sum(victim.claims.get(name, 0) for victim in plan.victims)
            self.incoming[name] = self.incoming.get(name, 0) + max(size - freed, 0)
        self.taken |= dict.fromkeys(plan.victims, ticket.queued)
        if plan.wakes:
            self.taken[plan.wakes] = ticket.queued

    def admits(self, instance: Instance, ticket: Ticket) -> bool:
        """Whether an instance may serve the ticket. A victim does so only within its grace period.

        The period starts no earlier than the instance was ready. Otherwise, with slow loads, each
        turn would serve fewer requests than had queued up during it, and the queue would only grow.
        """
        if ticket.rank < self.ranks.get(instance, LOW):
            return False
        return ticket.queued <= self._grace_end(instance)

    def _grace_end(self, instance: Instance) -> float:
        return max(self.taken.get(instance, math.inf), instance.ready_at) + self._grace

    def horizon(self, ticket: Ticket) -> float:
        """The latest arrival time at which a similar request would get the same decision."""
        moments = [math.inf]
        for variant, _ in ticket.candidates:
            moments += map(self._grace_end, variant.instances)
            moments += (math.nextafter(wait.until, 0) for wait in variant.backoff.values())
        return min(moment for moment in moments if moment >= ticket.arrived)


def place(
    variant: ScheduledVariant,
    tier: Tier,
    layout: Layout,
    ledger: Ledger,
    promises: Promises,
    tokens: int,
) -> Plan | None:
    """The least disruptive plan, or None if older requests have been promised the room."""
    kind = tier.kind
    if not layout.cards:
        return Plan(variant, kind, (), layout.context, {}, [])
    cost_of, best, best_cost = plan_cost(variant, tier, ledger), None, None
    for min_victim, rooms, context, size in _device_sets(layout, ledger):
        if best_cost and min_victim > best_cost[0]:
            break
        if tokens >= variant.spec.window(context):
            continue
        devices = tuple([device.id for _, device in rooms])
        claims = claims_on(variant, size, rooms)
        victims = choose_victims(variant, kind, devices, claims, ledger, promises)
        if victims is None:
            continue
        plan = Plan(variant, kind, devices, context, claims, victims, tier=tier.rank)
        cost = cost_of(plan)
        if best_cost is None or cost < best_cost:
            best, best_cost = plan, cost
    return best


def plan_cost(variant: ScheduledVariant, tier: Tier, ledger: Ledger) -> Callable[[Plan], _Cost]:
    """A sort key for a variant's plans within a tier, best first."""
    # Devices that the config lists by id are preferred in its order.
    listed = variant.spec.devices
    by_id = any(device.id in listed for device in tier.devices)
    scarce = None if by_id else _last_large_card(tier, ledger)

    def cost(plan: Plan) -> _Cost:
        name, context = plan.devices[0], plan.context or 0
        first = ledger.pools[name]
        # In order: the costliest victim, a context that is enough, sparing the last large card, the
        # larger context, the order in the config, the emptier card, and the tighter fit.
        return (
            max(map(_EVICTION_ORDER, plan.victims), default=_NO_VICTIM),
            -min(context, _ENOUGH_CONTEXT),
            scarce in plan.devices,
            -context,
            listed.index(name) if name in listed else len(listed),
            len(first.instances),
            first.free,
        )

    return cost


def _last_large_card(tier: Tier, ledger: Ledger) -> str | None:
    """Among cards of mixed sizes, the only large card, or the only large one that is empty."""
    size = max(device.budget for device in tier.devices) * _SAME_SIZE_SHARE
    large = [device.id for device in tier.devices if device.budget >= size]
    if len(large) == len(tier.devices):
        return None
    left = [name for name in large if not ledger.pools[name].instances] or large
    return left[0] if len(left) == 1 else None


def plan_wake(sleeper: Instance, ledger: Ledger, promises: Promises) -> Plan | None:
    """Plan to wake a sleeping instance, or return None if it cannot have its memory back."""
    variant, kind, devices = sleeper.variant, sleeper.kind, sleeper.devices
    claims = dict(sleeper.given_up)
    victims = choose_victims(variant, kind, devices, claims, ledger, promises, sleeper)
    if victims is None or sleeper in promises.taken:
        return None
    return Plan(variant, kind, devices, sleeper.context, claims, victims, sleeper, sleeper.split)


def sleeping_claims(
    victim: Instance, plan: Plan, ledger: Ledger, promises: Promises
) -> dict[str, int] | None:
    """The bytes that a victim would hold asleep, or None if it must be stopped.

    A victim sleeps only if its engine can, and if that leaves room for every promised plan.
    """
    sleep = victim.variant.spec.sleep
    if not sleep or victim.kind not in sleep.kinds or victim.state != "ready":
        return None
    if victim.leaving or victim.variant.retired or victim.variant is plan.variant:
        return None
    if plan.variant.ran_out.get(plan.kind) or any(ledger.devices[d].shared for d in victim.devices):
        return None
    claims = {name: min(sleep.per_device, victim.claims[name]) for name in victim.devices}
    claims[CPU] = victim.claims.get(CPU, 0) + (0 if victim.has_slept else sleep.host)
    for name, size in claims.items():
        pool = ledger.pools[name]
        # Count the other victims as gone. A dozing victim frees only its `given_up` bytes.
        gone = (v for v in plan.victims if v is victim or v.state != "dozing")
        after = pool.reserved - sum(v.claims.get(name, 0) for v in gone) + size
        after -= sum(v.given_up.get(name, 0) for v in plan.victims if v.state == "dozing")
        others = (p.claims.get(name, 0) for p in promises.plans.values())
        if after + sum(others) > pool.capacity:
            return None
    growth = claims[CPU] - victim.claims.get(CPU, 0)
    return claims if ledger.fits({CPU: growth}) else None


def _device_sets(layout: Layout, ledger: Ledger) -> list[_Candidate]:
    """The sets of devices that are large enough, those with the cheapest victims first."""
    found: list[_Candidate] = []
    min_room = layout.min_room
    if layout.cards == 1:
        last_size = context = None
        for room in layout.rooms:
            if room.size < min_room:
                break
            if room.size != last_size:
                last_size, (context, size) = room.size, layout.sized(room.size)
            pool = ledger.pools[room.device.id]
            full = pool.instances and size > pool.free
            min_victim = min(map(_EVICTION_ORDER, pool.instances)) if full else _NO_VICTIM
            found.append(_Candidate(min_victim, [room], context, size))
        return sorted(found, key=attrgetter("min_victim"))
    by_free = sorted(layout.rooms, key=lambda r: ledger.pools[r.device.id].reserved - r.size)
    for rooms in neighbours(layout.cards, layout.rooms, by_free):
        if (total := combined_room(layout.spec.spread, rooms)) >= min_room:
            found.append(_Candidate(_NO_VICTIM, rooms, *layout.sized(total)))
    return found


def neighbours(count: int, *orders: list[T]) -> Iterator[list[T]]:
    """Yield each run of `count` adjacent devices in each order. All subsets would be too many."""
    for order in orders:
        for start in range(len(order) - count + 1):
            yield order[start : start + count]


def choose_victims(
    variant: ScheduledVariant,
    kind: str,
    devices: tuple[str, ...],
    claims: dict[str, int],
    ledger: Ledger,
    promises: Promises,
    spare: Instance | None = None,
) -> list[Instance] | None:
    """Choose the instances to evict so that `claims` fit, or return None if none would do."""
    taken = promises.taken
    # A device never holds two instances of one variant.
    forced = [own for own in variant.instances if not set(own.devices).isdisjoint(devices)]
    if spare:
        forced.remove(spare)
    if forced and any(own.pinned or own in taken for own in forced):
        return None
    if variant.ran_out.get(kind) and not spare:
        # The last load ran out of memory here, so the retry evicts every idle instance.
        idle = (i for name in devices for i in ledger.pools[name].instances if not i.busy)
        forced = list(dict.fromkeys([*forced, *(i for i in idle if not (i.pinned or i in taken))]))
    victims = forced.copy()
    short = _shortfall(claims, victims, ledger, promises)
    for name in short:
        if short[name] <= 0:
            continue
        for instance in sorted(ledger.pools[name].instances, key=_EVICTION_ORDER):
            if instance.pinned or instance in taken or instance in victims or instance is spare:
                continue
            victims.append(instance)
            for pool in short:
                short[pool] -= instance.claims.get(pool, 0)
            if short[name] <= 0:
                break
        else:
            return None
    # A large victim may free enough to spare the cheaper victims chosen before it.
    for instance in reversed(victims[len(forced) : -1]):
        if all(short[pool] + instance.claims.get(pool, 0) <= 0 for pool in short):
            victims.remove(instance)
            for pool in short:
                short[pool] += instance.claims.get(pool, 0)
    return victims


def _shortfall(
    claims: dict[str, int], victims: list[Instance], ledger: Ledger, promises: Promises
) -> dict[str, int]:
    """The bytes that each pool would lack for these claims, once the victims are gone."""
    short = {}
    for name, size in claims.items():
        if size:
            pool = ledger.pools[name]
            short[name] = pool.reserved + promises.incoming.get(name, 0) + size - pool.capacity
            for victim in victims:
                short[name] -= victim.claims.get(name, 0)
    return short


def still_works(plan: Plan, tier: Tier, ledger: Ledger, promises: Promises) -> bool:
    """Whether a plan from an earlier pass is still valid. Drops its victims that have exited."""
    plan.victims = [victim for victim in plan.victims if victim.state != "gone"]
    own = (i for i in plan.variant.instances if not set(i.devices).isdisjoint(plan.devices))
    return (
        set(plan.devices) <= {device.id for device in tier.devices}
        and all(instance in plan.victims for instance in own)
        and not any(victim.pinned or victim in promises.taken for victim in plan.victims)
        and max(_shortfall(plan.claims, plan.victims, ledger, promises).values(), default=0) <= 0
    )
