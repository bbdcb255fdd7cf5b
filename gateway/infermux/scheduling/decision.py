"""What one request should do now. A real request and a dry run both ask here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from infermux.core.errors import ContextLengthExceeded, InfermuxError, NoDevice
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.placement import Promises, place, still_works, wake
from infermux.scheduling.sizing import Layout, lay_out, why_no_room
from infermux.scheduling.state import Instance, Plan, ScheduledVariant, Ticket

# Loads that nobody is waiting for back off this many times longer after a failure.
_BACKGROUND_PATIENCE = 10


@dataclass(slots=True)
class Decision:
    """With no `variant`, nothing can serve. With neither `instance` nor `plan`, it must wait."""

    variant: ScheduledVariant | None = None
    # The instance to use, once it is ready and has a free slot.
    instance: Instance | None = None
    plan: Plan | None = None
    # Variants that cannot serve it, and those passed over because their room is in use.
    refused: dict[ScheduledVariant, InfermuxError] = field(default_factory=dict)
    busy: list[ScheduledVariant] = field(default_factory=list)


def decide(ticket: Ticket, ledger: Ledger, promises: Promises) -> Decision:
    """The first variant that is loaded, or can be by evicting only idle instances.

    Failing that, the first that can be once busy ones have drained.
    """
    decision = Decision()
    for variant, tokens in _home_first(ticket):
        # Servers elsewhere are equals, so a full one is passed over, but only for another.
        if decision.instance and variant.spec.devices:
            break
        admitting = [
            instance
            for instance in variant.instances
            if not instance.leaving and instance.holds(tokens) and promises.admits(instance, ticket)
        ]
        if admitting:
            instance = _pick(admitting, ticket)
            full = instance.leases >= variant.spec.slots and not instance.devices
            if not (full and decision.instance):
                decision.variant, decision.instance, decision.plan = variant, instance, None
            if full:
                continue
            return decision
        found = _plan_for(variant, tokens, ticket, ledger, promises)
        if isinstance(found, InfermuxError):
            decision.refused[variant] = found
        elif found and not found.blocked:
            decision.variant, decision.instance, decision.plan = variant, None, found
            return decision
        elif not decision.instance:
            decision.busy.append(variant)
            if decision.variant is None or (found and not decision.plan):
                decision.variant, decision.plan = variant, found
    return decision


def _home_first(ticket: Ticket) -> Sequence[tuple[ScheduledVariant, int]]:
    """A server elsewhere that holds the conversation comes before the others next to it."""
    candidates, first = ticket.candidates, 0
    for at, (variant, _) in enumerate(candidates):
        if variant.spec.devices:
            first = at + 1
        elif at > first and ticket.conversation in variant.conversations:
            return (
                *candidates[:first],
                candidates[at],
                *candidates[first:at],
                *candidates[at + 1 :],
            )
    return candidates


def has_slot(instance: Instance) -> bool:
    return instance.state == "ready" and instance.leases < instance.variant.spec.slots


def preference(instance: Instance) -> int:
    """Where the instance's kind of device stands in its variant's list."""
    kinds = [name.partition(":")[0] for name in instance.variant.spec.devices]
    return kinds.index(instance.kind) if instance.kind in kinds else len(kinds)


def _pick(instances: list[Instance], ticket: Ticket) -> Instance:
    if len(instances) == 1:
        return instances[0]
    known = instances[0].variant.conversations
    home = None if ticket.conversation is None else known.get(ticket.conversation)
    return min(instances, key=lambda i: (not has_slot(i), i.epoch != home, preference(i), i.leases))


def _plan_for(
    variant: ScheduledVariant, tokens: int, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | InfermuxError | None:
    """A plan for a new instance; None to wait behind older requests; or why it cannot be."""
    tiers = ledger.tiers(variant.spec.build, variant.spec.devices)
    if isinstance(tiers, NoDevice):
        return tiers
    if older := promises.plans.get(variant):
        return older if tokens < variant.spec.window(older.context) else None
    for sleeper in variant.instances:
        usable = sleeper.leaving == "evicted" and not variant.retired and sleeper.holds(tokens)
        if sleeper.state == "asleep" and usable:
            woken = wake(sleeper, ledger, promises)
            if woken and not woken.blocked:
                return woken
    failures: list[InfermuxError] = []
    small = [variant.spec.window(i.context) for i in variant.instances if not i.holds(tokens)]
    blocked, possible, kept = None, False, ticket.plan
    for kind, devices in tiers.items():
        # Judged by its arrival, or a request would evict its own fallback to try this again.
        if (backoff := variant.backoff.get(kind)) and ticket.arrived < backoff.until:
            failures.insert(0, backoff.error)
        elif (layout := lay_out(variant, kind, devices, ledger)) is None:
            failures.append(why_no_room(variant, kind, devices, ledger))
        elif tokens >= (window := variant.spec.window(layout.context)):
            small.append(window)
        else:
            plan = place(variant, kind, layout, ledger, promises, tokens)
            if plan and not plan.blocked:
                return plan
            ours = kept and kept.variant is variant and kept.kind == kind
            if kept and ours and still_works(kept, devices, ledger, promises):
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


def windows(variant: ScheduledVariant, ledger: Ledger) -> list[int]:
    """The windows of the variant's instances, and the largest that each kind of device allows."""
    found = [instance.context for instance in variant.instances if not instance.leaving]
    found += [layout.context for layout in _layouts(variant, ledger)]
    return [int(variant.spec.window(context)) for context in found if context]


def _layouts(variant: ScheduledVariant, ledger: Ledger) -> Iterator[Layout]:
    tiers = ledger.tiers(variant.spec.build, variant.spec.devices)
    for kind, devices in () if isinstance(tiers, NoDevice) else tiers.items():
        if layout := lay_out(variant, kind, devices, ledger):
            yield layout


def growth(
    variant: ScheduledVariant, crowded: bool, ledger: Ledger, promises: Promises, now: float
) -> Plan | None:
    """One more instance that evicts nothing: on a better kind of device, or as a replica."""
    tiers = ledger.tiers(variant.spec.build, variant.spec.devices)
    if isinstance(tiers, NoDevice) or variant.retired or variant in promises.plans:
        return None
    if len(tiers) == 1 and not crowded:
        return None
    live = [instance for instance in variant.instances if not instance.leaving]
    if not live or any(instance.state == "loading" for instance in live):
        return None
    replicate = crowded and len(live) < (variant.policy.replicas or len(ledger.devices))
    better = True
    for kind, devices in tiers.items():
        better = better and all(instance.kind != kind for instance in live)
        if not (better or replicate):
            return None
        backoff = variant.backoff.get(kind)
        if backoff and now < backoff.until + _BACKGROUND_PATIENCE * backoff.delay:
            continue
        if not better and (not devices or not (variant.spec.named or kind == live[0].kind)):
            continue
        layout = lay_out(variant, kind, devices, ledger)
        plan = layout and place(variant, kind, layout, ledger, promises)
        if plan and not plan.victims and ledger.fits(plan.claims):
            return plan
    return None
