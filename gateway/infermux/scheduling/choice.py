"""What one request should do now. A real request and a dry run both ask here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from infermux.core.errors import ContextLengthExceeded, InfermuxError, NoDevice
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.placement import Promises, place, still_works, wake
from infermux.scheduling.sizing import Layout, lay_out, why_no_room
from infermux.scheduling.state import Instance, Plan, Ticket, Unit

# Loads that nobody is waiting for back off this many times longer after a failure.
_BACKGROUND_PATIENCE = 10


@dataclass(slots=True)
class Choice:
    """With no `unit`, nothing can serve. With neither `instance` nor `plan`, it must wait."""

    unit: Unit | None = None
    # The instance to use, once it is ready and has a free slot.
    instance: Instance | None = None
    plan: Plan | None = None
    # Variants that cannot serve it, and those passed over because their room is in use.
    refused: dict[Unit, InfermuxError] = field(default_factory=dict)
    busy: list[Unit] = field(default_factory=list)


def choose(ticket: Ticket, ledger: Ledger, promises: Promises) -> Choice:
    """The first variant that is loaded, or can be by evicting only idle instances.

    Failing that, the first that can be once busy ones have drained.
    """
    choice = Choice()
    for unit, tokens in _home_first(ticket):
        # Servers elsewhere are equals, so a full one is passed over, but only for another.
        if choice.instance and unit.shape.devices:
            break
        admitting = [
            instance
            for instance in unit.instances
            if not instance.leaving and instance.holds(tokens) and promises.admits(instance, ticket)
        ]
        if admitting:
            instance = _pick(admitting, ticket)
            full = instance.leases >= unit.shape.slots and not instance.devices
            if not (full and choice.instance):
                choice.unit, choice.instance, choice.plan = unit, instance, None
            if full:
                continue
            return choice
        found = _plan_for(unit, tokens, ticket, ledger, promises)
        if isinstance(found, InfermuxError):
            choice.refused[unit] = found
        elif found and not found.blocked:
            choice.unit, choice.instance, choice.plan = unit, None, found
            return choice
        elif not choice.instance:
            choice.busy.append(unit)
            if choice.unit is None or (found and not choice.plan):
                choice.unit, choice.plan = unit, found
    return choice


def _home_first(ticket: Ticket) -> Sequence[tuple[Unit, int]]:
    """A server elsewhere that holds the conversation comes before the others next to it."""
    candidates, first = ticket.candidates, 0
    for at, (unit, _) in enumerate(candidates):
        if unit.shape.devices:
            first = at + 1
        elif at > first and ticket.conversation in unit.conversations:
            return (
                *candidates[:first],
                candidates[at],
                *candidates[first:at],
                *candidates[at + 1 :],
            )
    return candidates


def has_slot(instance: Instance) -> bool:
    return instance.state == "ready" and instance.leases < instance.unit.shape.slots


def preference(instance: Instance) -> int:
    """Where the instance's kind of device stands in its variant's list."""
    kinds = [name.partition(":")[0] for name in instance.unit.shape.devices]
    return kinds.index(instance.kind) if instance.kind in kinds else len(kinds)


def _pick(instances: list[Instance], ticket: Ticket) -> Instance:
    if len(instances) == 1:
        return instances[0]
    known = instances[0].unit.conversations
    home = None if ticket.conversation is None else known.get(ticket.conversation)
    return min(instances, key=lambda i: (not has_slot(i), i.epoch != home, preference(i), i.leases))


def _plan_for(
    unit: Unit, tokens: int, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | InfermuxError | None:
    """A plan for a new instance; None to wait behind older requests; or why it cannot be."""
    tiers = ledger.tiers(unit.shape.build, unit.shape.devices)
    if isinstance(tiers, NoDevice):
        return tiers
    if older := promises.plans.get(unit):
        return older if tokens < unit.shape.window(older.context) else None
    for sleeper in unit.instances:
        usable = sleeper.leaving == "evicted" and not unit.retired and sleeper.holds(tokens)
        if sleeper.state == "asleep" and usable:
            woken = wake(sleeper, ledger, promises)
            if woken and not woken.blocked:
                return woken
    failures: list[InfermuxError] = []
    small = [unit.shape.window(i.context) for i in unit.instances if not i.holds(tokens)]
    blocked, possible, kept = None, False, ticket.plan
    for kind, seats in tiers.items():
        # Judged by its arrival, or a request would evict its own fallback to try this again.
        if (backoff := unit.backoff.get(kind)) and ticket.arrived < backoff.until:
            failures.insert(0, backoff.error)
        elif (layout := lay_out(unit, kind, seats, ledger)) is None:
            failures.append(why_no_room(unit, kind, seats, ledger))
        elif tokens >= (window := unit.shape.window(layout.context)):
            small.append(window)
        else:
            plan = place(unit, kind, layout, ledger, promises, tokens)
            if plan and not plan.blocked:
                return plan
            ours = kept and kept.unit is unit and kept.kind == kind
            if kept and ours and still_works(kept, seats, ledger, promises):
                plan = blocked = kept
            blocked = blocked or plan
            # With no promise in the way, only the variant's own pinned instance can be.
            possible = possible or bool(plan or promises.plans)
    if possible:
        return blocked
    # A fault that may pass comes first, so that the client retries rather than gives up.
    failures.sort(key=lambda error: error.status < 500)
    if small and not (failures and failures[0].status >= 500):
        return ContextLengthExceeded.of(tokens, int(max(small)))
    if not failures:
        return NoDevice("Its devices have no room for it.", "Unpin a model.")
    first, *others = failures
    return type(first)(" ".join(map(str, failures))) if others else first


def windows(unit: Unit, ledger: Ledger) -> list[int]:
    """The windows of the variant's instances, and the largest that each kind of device allows."""
    found = [instance.context for instance in unit.instances if not instance.leaving]
    found += [layout.context for layout in _layouts(unit, ledger)]
    return [int(unit.shape.window(context)) for context in found if context]


def _layouts(unit: Unit, ledger: Ledger) -> Iterator[Layout]:
    tiers = ledger.tiers(unit.shape.build, unit.shape.devices)
    for kind, seats in () if isinstance(tiers, NoDevice) else tiers.items():
        if layout := lay_out(unit, kind, seats, ledger):
            yield layout


def growth(
    unit: Unit, crowded: bool, ledger: Ledger, promises: Promises, now: float
) -> Plan | None:
    """One more instance that evicts nothing: on a better kind of device, or as a replica."""
    tiers = ledger.tiers(unit.shape.build, unit.shape.devices)
    if isinstance(tiers, NoDevice) or unit.retired or unit in promises.plans:
        return None
    if len(tiers) == 1 and not crowded:
        return None
    live = [instance for instance in unit.instances if not instance.leaving]
    if not live or any(instance.state == "loading" for instance in live):
        return None
    replicate = crowded and len(live) < (unit.policy.replicas or len(ledger.seats))
    better = True
    for kind, seats in tiers.items():
        better = better and all(instance.kind != kind for instance in live)
        if not (better or replicate):
            return None
        backoff = unit.backoff.get(kind)
        if backoff and now < backoff.until + _BACKGROUND_PATIENCE * backoff.delay:
            continue
        if not better and (not seats or not (unit.shape.named or kind == live[0].kind)):
            continue
        layout = lay_out(unit, kind, seats, ledger)
        plan = layout and place(unit, kind, layout, ledger, promises)
        if plan and not plan.victims and ledger.fits(plan.claims):
            return plan
    return None
