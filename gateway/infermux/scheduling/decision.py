"""What one request should do now. A real request and a dry run both ask here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from infermux.core.devices import CPU
from infermux.core.errors import ContextLengthExceeded, InfermuxError, ModelTooLarge, NoDevice
from infermux.scheduling.ledger import Ledger, Tier, Tiers
from infermux.scheduling.offload import can_split, division, place_split
from infermux.scheduling.placement import Promises, place, still_works, wake
from infermux.scheduling.priorities import has_room
from infermux.scheduling.sizing import lay_out, why_no_room
from infermux.scheduling.state import Instance, Plan, ScheduledVariant, Ticket

# Loads that nobody is waiting for back off this many times longer after a failure.
_BACKGROUND_PATIENCE = 10
# All on one tier; split in the room that evicting gives; or split beside the models at work.
_Way = Literal["whole", "split", "beside"]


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

    Failing that, the first that can be once busy ones have drained. A server elsewhere is used
    only if no variant above it can serve, or if it has `spill` and those are busy.
    """
    decision = Decision()
    # The place in the config of the first variant that can serve, but is busy.
    first_busy = len(ticket.candidates)
    for at in _home_first(ticket):
        variant, tokens = ticket.candidates[at]
        if variant.spec.devices:
            # A request waits for a slot, and does not load a lesser variant instead.
            if decision.instance:
                continue
        elif first_busy < at and not variant.policy.spill:
            continue
        admitting = [
            instance
            for instance in variant.instances
            if not instance.leaving and instance.holds(tokens) and promises.admits(instance, ticket)
        ]
        if admitting:
            instance = _pick(admitting, ticket)
            full = instance.leases >= variant.spec.slots or not has_room(instance, ticket)
            if not (full and decision.instance):
                decision.variant, decision.instance, decision.plan = variant, instance, None
            if full:
                first_busy = min(first_busy, at)
                continue
            return decision
        found = _plan_for(variant, tokens, ticket, ledger, promises)
        if isinstance(found, InfermuxError):
            decision.refused[variant] = found
        elif found and not found.blocked:
            decision.variant, decision.instance, decision.plan = variant, None, found
            return decision
        elif not decision.instance:
            first_busy = min(first_busy, at)
            decision.busy.append(variant)
            if decision.variant is None or (found and not decision.plan):
                decision.variant, decision.plan = variant, found
    return decision


def _home_first(ticket: Ticket) -> Sequence[int]:
    """The order in which to try its candidates, by index.

    A server with `spill` that holds the conversation comes before the servers just above it.
    """
    order, first = range(len(ticket.candidates)), 0
    for at, (variant, _) in enumerate(ticket.candidates):
        if variant.spec.devices:
            first = at + 1
        elif at > first and variant.policy.spill and ticket.conversation in variant.conversations:
            return (*order[:first], at, *order[first:at], *order[at + 1 :])
    return order


def has_slot(instance: Instance) -> bool:
    return instance.state == "ready" and instance.leases < instance.variant.spec.slots


def preference(instance: Instance) -> int:
    """Lower for an instance on better devices. The CPU's is last among equals."""
    return 2 * instance.tier + (instance.kind == CPU)


def _pick(instances: list[Instance], ticket: Ticket) -> Instance:
    if len(instances) == 1:
        return instances[0]
    known = instances[0].variant.conversations
    home = None if ticket.conversation is None else known.get(ticket.conversation)
    free = [i for i in instances if has_slot(i) and has_room(i, ticket)]
    return min(free or instances, key=lambda i: (i.epoch != home, preference(i), i.leases))


def _plan_for(
    variant: ScheduledVariant, tokens: int, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | InfermuxError | None:
    """A plan for a new instance; None to wait behind older requests; or why it cannot be."""
    tiers = ledger.tiers_of(variant.spec)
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
    for tier, way in _attempts(variant, tiers):
        # Judged by its arrival, or a request would evict its own fallback to try this again.
        if (backoff := variant.backoff.get(tier.kind)) and ticket.arrived < backoff.until:
            failures = [backoff.error, *(e for e in failures if e is not backoff.error)]
            continue
        plan = _attempt(variant, tier, way, tokens, ledger, promises)
        if isinstance(plan, Plan) and not plan.blocked:
            return plan
        if way == "beside":
            continue
        if isinstance(plan, InfermuxError):
            # Where it can be split, that attempt has the last word.
            failures += [plan] * (way == "split" or not can_split(variant.spec, tier))
        elif isinstance(plan, int | float):
            small.append(plan)
        else:
            ours = kept and kept.variant is variant and kept.kind == tier.kind
            if kept and ours and still_works(kept, tier.devices, ledger, promises):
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


def _attempts(variant: ScheduledVariant, tiers: Tiers) -> Iterator[tuple[Tier, _Way]]:
    """Any card that holds it whole, then a split, and only then the CPU or a shared device."""
    spec, cards = variant.spec, list[Tier]()
    # A pinned instance would never leave, to load again with more room.
    beside = not variant.policy.pinned and any(tier.kind == CPU for tier in tiers)
    for tier in (*tiers, None):
        if tier is None or not can_split(spec, tier):
            yield from ((card, "split") for card in cards)
            yield from ((card, "beside") for card in cards if beside)
            cards = []
        else:
            cards.append(tier)
        if tier and not (cards and spec.offload and spec.offload.manual):
            yield tier, "whole"


def _attempt(
    variant: ScheduledVariant,
    tier: Tier,
    way: _Way,
    tokens: int,
    ledger: Ledger,
    promises: Promises,
) -> Plan | InfermuxError | float | None:
    """A plan; why it cannot fit; its window, if that is too small; or None for room promised."""
    spec = variant.spec
    if way == "whole":
        if (layout := lay_out(variant, tier, ledger)) is None:
            return why_no_room(variant, tier, ledger)
        if tokens >= (window := spec.window(layout.context)):
            return window
        return place(variant, tier, layout, ledger, promises, tokens)
    beside = promises if way == "beside" else None
    found = division(variant, tier, ledger, tokens, beside)
    if not (found := found or division(variant, tier, ledger, 0, beside)):
        error = why_no_room(variant, tier, ledger)
        if isinstance(error, ModelTooLarge):
            how = "with its offload options" if spec.offload and spec.offload.manual else "either"
            return ModelTooLarge(f"{error.cause} No split fits {how}.", error.remedy)
        return error
    if tokens >= (window := spec.window(found.context)):
        return window
    return place_split(variant, tier, found, tokens, ledger, promises)


def windows(variant: ScheduledVariant, ledger: Ledger) -> list[int]:
    """The windows of the variant's instances, and the largest that each tier allows."""
    spec, tiers = variant.spec, ledger.tiers_of(variant.spec)
    found = [instance.context for instance in variant.instances if not instance.leaving]
    for tier, way in () if isinstance(tiers, NoDevice) else _attempts(variant, tiers):
        if way == "whole" and (layout := lay_out(variant, tier, ledger)):
            found.append(layout.context)
        elif way == "split":
            divisions = (division(variant, tier, ledger, n) for n in (0, spec.context or 0))
            found += [one.context for one in divisions if one]
    return [int(spec.window(context)) for context in found if context]


def growth(
    variant: ScheduledVariant, crowded: bool, ledger: Ledger, promises: Promises, now: float
) -> Plan | None:
    """One more instance that evicts nothing: on a better tier, or as a replica."""
    tiers = ledger.tiers_of(variant.spec)
    if isinstance(tiers, NoDevice) or variant.retired or variant in promises.plans:
        return None
    if len(tiers) == 1 and not crowded:
        return None
    live = [instance for instance in variant.instances if not instance.leaving]
    if not live or any(instance.state == "loading" for instance in live):
        return None
    replicate = crowded and len(live) < (variant.policy.replicas or len(ledger.devices))
    better, used = True, {name for instance in live for name in instance.devices}
    for tier, way in _attempts(variant, tiers):
        ours = any(device.id in used for device in tier.devices)
        better = better and not ours and bool(tier.devices)
        if not (better or replicate):
            return None
        backoff = variant.backoff.get(tier.kind)
        if way == "beside" or (
            backoff and now < backoff.until + _BACKGROUND_PATIENCE * backoff.delay
        ):
            continue
        if not better and (not tier.devices or not (variant.spec.named or ours)):
            continue
        plan = _attempt(variant, tier, way, 0, ledger, promises)
        if not isinstance(plan, Plan) or plan.victims or not ledger.fits(plan.claims):
            continue
        # A replica that is partly on the CPU would only slow the others.
        if better or not (plan.split and plan.split.partial):
            return plan
    return None
