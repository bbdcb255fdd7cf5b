"""Choosing an instance's devices, and what to evict for it."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter

from infermux.core.devices import CPU
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.sizing import Layout, claims_on, usable
from infermux.scheduling.state import (
    LOW,
    NORMAL,
    DeviceBudget,
    Instance,
    Plan,
    ScheduledVariant,
    Ticket,
)

# The least that its victims could cost, the devices with their room, the context and the bytes.
_Candidate = tuple[tuple[int, float], Sequence[tuple[int, DeviceBudget]], int | None, int]
_Cost = tuple[tuple[int, float], int, bool, int, int, int, int]
_RANK = attrgetter("rank")
_NO_VICTIM = (-1, 0.0)
# A longer prompt moves the model to a card with more room.
_ENOUGH_CONTEXT = 8192
# Cards that are sold as one size differ a little.
_ALIKE = 0.95


class Promises:
    """What older requests are waiting for. A newer one may use only what these leave."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.plans: dict[ScheduledVariant, Plan] = {}
        # Bytes by pool, beyond those that the plans' victims will free.
        self.incoming: dict[str, int] = {}
        # Each victim, with the arrival of the request that needs it gone.
        self.taken: dict[Instance, float] = {}
        # The rank of that request.
        self.ranks: dict[Instance, int] = {}

    def add(self, plan: Plan, arrived: float, rank: int = NORMAL) -> None:
        self.plans[plan.variant] = plan
        self.ranks |= dict.fromkeys(plan.victims, rank)
        for name, size in plan.claims.items():
            freed = sum(victim.claims.get(name, 0) for victim in plan.victims)
            self.incoming[name] = self.incoming.get(name, 0) + max(size - freed, 0)
        for victim in plan.victims:
            self.taken[victim] = arrived
        if plan.wakes:
            self.taken[plan.wakes] = arrived

    def admits(self, instance: Instance, ticket: Ticket) -> bool:
        """A victim serves those who came within the grace period, and then drains.

        The period starts no earlier than the instance was ready. Otherwise, with slow loads, each
        turn would serve less than had queued up during it, and the queue would only grow.
        """
        if ticket.rank < self.ranks.get(instance, LOW):
            return False
        return ticket.queued <= self._closes(instance)

    def _closes(self, instance: Instance) -> float:
        return max(self.taken.get(instance, math.inf), instance.ready_at) + self._grace

    def horizon(self, ticket: Ticket) -> float:
        """The last moment at which a like request could have arrived, and fare as this one does."""
        moments = [math.inf]
        for variant, _ in ticket.candidates:
            moments += map(self._closes, variant.instances)
            moments += (math.nextafter(wait.until, 0) for wait in variant.backoff.values())
        return min(moment for moment in moments if moment >= ticket.arrived)


def place(
    variant: ScheduledVariant,
    tier: Tier,
    layout: Layout,
    ledger: Ledger,
    promises: Promises,
    tokens: int = 0,
) -> Plan | None:
    """The least disruptive plan, or None if older requests have been promised the room."""
    kind = tier.kind
    if not layout.cards:
        return Plan(variant, kind, (), layout.context, {}, [])
    cost_of, best, best_cost = cost_among(variant, tier, ledger), None, None
    for floor, rooms, context, size in _device_sets(layout, ledger):
        if best_cost and floor > best_cost[0]:
            break
        if tokens >= variant.spec.window(context):
            continue
        devices = tuple([device.id for _, device in rooms])
        claims = claims_on(variant, size, rooms)
        victims = victims_for(variant, kind, devices, claims, ledger, promises)
        if victims is None:
            continue
        plan = Plan(variant, kind, devices, context, claims, victims, tier=tier.rank)
        cost = cost_of(plan)
        if best_cost is None or cost < best_cost:
            best, best_cost = plan, cost
    return best


def cost_among(variant: ScheduledVariant, tier: Tier, ledger: Ledger) -> Callable[[Plan], _Cost]:
    """Orders a variant's plans within a tier, best first."""
    # Devices that the config lists by id are preferred in its order.
    listed = variant.spec.devices
    by_id = any(device.id in listed for device in tier.devices)
    scarce = None if by_id else _last_large_card(tier, ledger)

    def cost(plan: Plan) -> _Cost:
        name, context = plan.devices[0], plan.context or 0
        first = ledger.pools[name]
        # The dearest victim decides. Then come a window that will do, keeping a large card for a
        # large model, the larger window, the emptier card, and the tighter fit.
        return (
            max(map(_RANK, plan.victims), default=_NO_VICTIM),
            -min(context, _ENOUGH_CONTEXT),
            scarce in plan.devices,
            -context,
            listed.index(name) if name in listed else len(listed),
            len(first.instances),
            first.capacity - first.reserved,
        )

    return cost


def _last_large_card(tier: Tier, ledger: Ledger) -> str | None:
    """The one card of the largest size that is empty, or the only one that there is."""
    size = max(device.budget for device in tier.devices) * _ALIKE
    large = [device.id for device in tier.devices if device.budget >= size]
    if len(large) == len(tier.devices):
        return None
    left = [name for name in large if not ledger.pools[name].instances] or large
    return left[0] if len(left) == 1 else None


def wake(sleeper: Instance, ledger: Ledger, promises: Promises) -> Plan | None:
    """The plan that gives a sleeping instance its memory back."""
    variant, kind, devices = sleeper.variant, sleeper.kind, sleeper.devices
    claims = dict(sleeper.yielded)
    victims = victims_for(variant, kind, devices, claims, ledger, promises, sleeper)
    if victims is None or sleeper in promises.taken:
        return None
    return Plan(variant, kind, devices, sleeper.context, claims, victims, sleeper, sleeper.split)


def sleeping_claims(
    victim: Instance, plan: Plan, ledger: Ledger, promises: Promises
) -> dict[str, int] | None:
    """What a victim would hold asleep, if it can sleep and that leaves every plan its room."""
    sleep = victim.variant.spec.sleep
    if not sleep or victim.kind not in sleep.kinds or victim.state != "ready":
        return None
    if victim.leaving or victim.variant.retired or victim.variant is plan.variant:
        return None
    if plan.variant.ran_out.get(plan.kind) or any(ledger.devices[d].shared for d in victim.devices):
        return None
    claims = {name: min(sleep.per_device, victim.claims[name]) for name in victim.devices}
    claims[CPU] = victim.claims.get(CPU, 0) + (0 if victim.slept else sleep.host)
    for name, size in claims.items():
        pool = ledger.pools[name]
        # The other victims count as gone, but for those that have just been put to sleep.
        gone = (v for v in plan.victims if v is victim or v.state != "dozing")
        after = pool.reserved - sum(v.claims.get(name, 0) for v in gone) + size
        after -= sum(v.yielded.get(name, 0) for v in plan.victims if v.state == "dozing")
        others = (p.claims.get(name, 0) for p in promises.plans.values())
        if after + sum(others) > pool.capacity:
            return None
    growth = claims[CPU] - victim.claims.get(CPU, 0)
    return claims if ledger.fits({CPU: growth}) else None


def _device_sets(layout: Layout, ledger: Ledger) -> list[_Candidate]:
    """The sets that are large enough, cheapest first."""
    found: list[_Candidate] = []
    least = layout.least
    if layout.cards == 1:
        last_room = context = None
        for pair in layout.rooms:
            if (room := pair[0]) < least:
                break
            if room != last_room:
                last_room, (context, size) = room, layout.sized(room)
            pool = ledger.pools[pair[1].id]
            full = pool.instances and size > pool.capacity - pool.reserved
            floor = min(map(_RANK, pool.instances)) if full else _NO_VICTIM
            found.append((floor, [pair], context, size))
        return sorted(found, key=itemgetter(0))
    # Runs of neighbours by size and by free memory, where every subset would be too many.
    by_free = sorted(layout.rooms, key=lambda pair: ledger.pools[pair[1].id].reserved - pair[0])
    for order in (layout.rooms, by_free):
        for start in range(len(order) - layout.cards + 1):
            rooms = order[start : start + layout.cards]
            if (room := usable(layout.spec.spread, rooms)) >= least:
                found.append((_NO_VICTIM, rooms, *layout.sized(room)))
    return found


def victims_for(
    variant: ScheduledVariant,
    kind: str,
    devices: tuple[str, ...],
    claims: dict[str, int],
    ledger: Ledger,
    promises: Promises,
    spare: Instance | None = None,
) -> list[Instance] | None:
    taken = promises.taken
    # A device never holds two instances of one variant.
    forced = [own for own in variant.instances if not set(own.devices).isdisjoint(devices)]
    if spare:
        forced.remove(spare)
    if forced and any(own.pinned or own in taken for own in forced):
        return None
    if variant.ran_out.get(kind) and not spare:
        # The ledger was wrong about the room here, so the retry gets all that is idle.
        idle = (i for name in devices for i in ledger.pools[name].instances if not i.busy)
        forced = list(dict.fromkeys([*forced, *(i for i in idle if not (i.pinned or i in taken))]))
    victims = forced.copy()
    short = _shortfall(claims, victims, ledger, promises)
    for name in short:
        if short[name] <= 0:
            continue
        for instance in sorted(ledger.pools[name].instances, key=_RANK):
            if instance.pinned or instance in taken or instance in victims or instance is spare:
                continue
            victims.append(instance)
            for pool in short:
                short[pool] -= instance.claims.get(pool, 0)
            if short[name] <= 0:
                break
        else:
            return None
    # A large victim may have made the cheaper ones before it needless.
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


def still_works(
    plan: Plan, devices: Sequence[DeviceBudget], ledger: Ledger, promises: Promises
) -> bool:
    """Whether a plan from an earlier round can be kept. Forgets its victims that are gone."""
    plan.victims = [victim for victim in plan.victims if victim.state != "gone"]
    own = (i for i in plan.variant.instances if not set(i.devices).isdisjoint(plan.devices))
    return (
        set(plan.devices) <= {device.id for device in devices}
        and all(instance in plan.victims for instance in own)
        and not any(victim.pinned or victim in promises.taken for victim in plan.victims)
        and max(_shortfall(plan.claims, plan.victims, ledger, promises).values(), default=0) <= 0
    )
