"""Decides what one request does next. Real requests and `explain` both use this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from infermux.core.devices import CPU
from infermux.core.errors import ContextLengthExceeded, InfermuxError, ModelTooLarge, NoDevice
from infermux.scheduling.borrowing import plan_borrowing, plan_loan, pool_divisions
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.offload import can_split, find_division, place_split
from infermux.scheduling.placement import Promises, place, plan_wake, still_works
from infermux.scheduling.priorities import allows_slot
from infermux.scheduling.sizing import lay_out, why_no_room
from infermux.scheduling.state import Instance, Plan, ScheduledVariant, Ticket

# After a failure, a load that no request is waiting for backs off this many extra delays.
_BACKGROUND_BACKOFF_DELAYS = 10
# How to place a variant: "whole", with no split; "split", in the room that evictions would free; or
# split "beside" the busy instances, in the room that they leave.
_Mode = Literal["whole", "split", "beside"]


@dataclass(slots=True)
class Decision:
    """Without `variant` the request is refused. Without `instance` or `plan` it must wait."""

    variant: ScheduledVariant | None = None
    # The instance to use, once it is ready and has a free slot.
    instance: Instance | None = None
    plan: Plan | None = None
    # The variants that cannot serve the request, and those skipped because their room is in use.
    refused: dict[ScheduledVariant, InfermuxError] = field(default_factory=dict)
    busy: list[ScheduledVariant] = field(default_factory=list)


def decide(ticket: Ticket, ledger: Ledger, promises: Promises) -> Decision:
    """Choose the first variant that is loaded, or can be by evicting only idle instances.

    Failing that, choose the first that can be loaded once busy instances have drained. A remote
    server is used only if no variant above it can serve, or if it has `spill` and those are busy.
    """
    decision = Decision()
    # The index of the first candidate that can serve, but is busy.
    first_busy = len(ticket.candidates)
    for at in _candidate_order(ticket):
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
            instance = _pick_instance(admitting, ticket)
            full = instance.leases >= variant.spec.slots or not allows_slot(instance, ticket)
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


def _candidate_order(ticket: Ticket) -> Sequence[int]:
    """The indices of the ticket's candidates, in the order to try them.

    A remote server with `spill` that last served the conversation moves ahead of the remote servers
    directly above it.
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
    """A sort key that puts instances on better devices first, and the CPU last within a tier."""
    return 2 * instance.tier + (instance.kind == CPU)


def _pick_instance(instances: list[Instance], ticket: Ticket) -> Instance:
    if len(instances) == 1:
        return instances[0]
    known = instances[0].variant.conversations
    home = None if ticket.conversation is None else known.get(ticket.conversation)
    free = [i for i in instances if has_slot(i) and allows_slot(i, ticket)]
    return min(free or instances, key=lambda i: (i.epoch != home, preference(i), i.leases))


def _plan_for(
    variant: ScheduledVariant, tokens: int, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | InfermuxError | None:
    """Plan a new instance. Returns None to wait behind older requests, or an error to refuse."""
    if variant.spec.loan_claims:
        return plan_loan(variant, ticket, ledger, promises)
    tiers = ledger.tiers_of(variant.spec)
    if isinstance(tiers, NoDevice):
        return tiers
    if variant.is_paused:
        return None
    if older := promises.plans.get(variant):
        return older if tokens < variant.spec.window(older.context) else None
    for sleeper in variant.instances:
        usable = sleeper.leaving == "evicted" and not variant.retired and sleeper.holds(tokens)
        if sleeper.state == "asleep" and usable:
            woken = plan_wake(sleeper, ledger, promises)
            if woken and not woken.blocked:
                return woken
    failures: list[InfermuxError] = []
    too_small = [variant.spec.window(i.context) for i in variant.instances if not i.holds(tokens)]
    blocked, possible, previous, may_fit_here = None, False, ticket.plan, False
    for tier, mode in _attempts(variant, tiers):
        # Compare with the arrival, not the present. Otherwise, once the backoff ended, a request
        # would evict its own fallback to retry this tier.
        if (backoff := variant.backoff.get(tier.kind)) and ticket.arrived < backoff.until:
            failures = [backoff.error, *(e for e in failures if e is not backoff.error)]
            may_fit_here = True
            continue
        plan = _attempt(variant, tier, mode, tokens, ledger, promises)
        if isinstance(plan, Plan) and not plan.blocked:
            return plan
        if mode == "beside":
            continue
        if isinstance(plan, InfermuxError):
            # If the variant can be split on this tier, report only the split's error.
            if mode == "split" or not can_split(variant.spec, tier):
                failures.append(plan)
        elif isinstance(plan, int | float):
            too_small.append(plan)
            may_fit_here = True
        else:
            ours = previous and previous.variant is variant and previous.kind == tier.kind
            if previous and ours and still_works(previous, tier, ledger, promises):
                plan = blocked = previous
            blocked = blocked or plan
            # With no plan and no promises, only its own pinned instance is blocking the variant.
            possible = possible or bool(plan or promises.plans)
    if possible:
        return blocked
    # A 5xx error may be temporary. Put it first, so that the client retries.
    failures.sort(key=lambda error: error.status < 500)
    if failures and variant.spec.may_borrow and ledger.has_peers and not may_fit_here:
        plan = plan_borrowing(variant, tiers, tokens, ticket, ledger, promises, failures[0])
        if isinstance(plan, InfermuxError):
            failures = [plan]
        elif isinstance(plan, int | float):
            return ContextLengthExceeded.of(tokens, int(max((plan, *too_small))))
        elif plan or promises.plans:
            return plan
    if too_small and not (failures and failures[0].status >= 500):
        return ContextLengthExceeded.of(tokens, int(max(too_small)))
    if not failures:
        return NoDevice("Its devices have no room for it.", "Unpin a model.")
    first, *others = failures
    return type(first)(" ".join(map(str, failures))) if others else first


def _attempts(variant: ScheduledVariant, tiers: list[Tier]) -> Iterator[tuple[Tier, _Mode]]:
    """Yield the placements to try: whole on any card, then split, then CPU or shared devices."""
    spec, cards = variant.spec, list[Tier]()
    # A pinned instance is never reloaded, so a split beside busy instances would stay cramped.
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
    mode: _Mode,
    tokens: int,
    ledger: Ledger,
    promises: Promises,
) -> Plan | InfermuxError | float | None:
    """Try one placement.

    Returns a plan; an error if the variant cannot fit; the window if it is too small for `tokens`;
    or None if the room is promised to older requests.
    """
    spec = variant.spec
    if mode == "whole":
        if (layout := lay_out(variant, tier, ledger)) is None:
            return why_no_room(variant, tier, ledger)
        if tokens >= (window := spec.window(layout.context)):
            return window
        return place(variant, tier, layout, ledger, promises, tokens)
    beside = promises if mode == "beside" else None
    found = find_division(variant, tier, ledger, tokens, beside)
    found = found or find_division(variant, tier, ledger, 0, beside)
    if not found:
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
    found: list[int | None] = []
    for tier, mode in () if isinstance(tiers, NoDevice) else _attempts(variant, tiers):
        if mode == "whole" and (layout := lay_out(variant, tier, ledger)):
            found.append(layout.context)
        elif mode == "split":
            divisions = (find_division(variant, tier, ledger, n) for n in (0, spec.context or 0))
            found += [one.context for one in divisions if one]
    if not (found or isinstance(tiers, NoDevice)):
        pooled = (pool_divisions(variant, tiers, ledger, n) for n in (0, spec.context or 0))
        found += [one.division.context for divisions in pooled for one in divisions]
    found += [instance.context for instance in variant.live_instances()]
    return [int(spec.window(context)) for context in found if context]


def plan_growth(
    variant: ScheduledVariant, crowded: bool, ledger: Ledger, promises: Promises, now: float
) -> Plan | None:
    """Plan an extra instance that evicts nothing: on a better tier or, if `crowded`, a replica."""
    tiers = ledger.tiers_of(variant.spec)
    if isinstance(tiers, NoDevice) or variant.retired or variant in promises.plans:
        return None
    if len(tiers) == 1 and not crowded:
        return None
    live = variant.live_instances()
    if not live or any(instance.state == "loading" for instance in live):
        return None
    replicate = crowded and len(live) < (variant.policy.replicas or len(ledger.devices))
    better, used = True, {name for instance in live for name in instance.devices}
    for tier, mode in _attempts(variant, tiers):
        ours = any(device.id in used for device in tier.devices)
        better = better and not ours and bool(tier.devices)
        if not (better or replicate):
            return None
        backoff = variant.backoff.get(tier.kind)
        backing_off = backoff and now < backoff.until + _BACKGROUND_BACKOFF_DELAYS * backoff.delay
        if mode == "beside" or backing_off:
            continue
        if not better and (not tier.devices or not (variant.spec.named or ours)):
            continue
        plan = _attempt(variant, tier, mode, 0, ledger, promises)
        if not isinstance(plan, Plan) or plan.victims or not ledger.fits(plan.claims):
            continue
        # A replica that is partly on the CPU would only slow the others.
        if better or not (plan.split and plan.split.partial):
            return plan
    return None
