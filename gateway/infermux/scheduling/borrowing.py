"""Plans for a model that needs other machines' devices, and for lending this machine's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from infermux.core.devices import CPU, peer_of
from infermux.core.errors import InfermuxError, ModelTooLarge, NoDevice
from infermux.core.units import format_size
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.offload import needs_of
from infermux.scheduling.placement import Promises, choose_victims, still_works
from infermux.scheduling.pool_splitting import BorrowedRoom, Rooms, divide_in_pool
from infermux.scheduling.splitting import Division
from infermux.scheduling.state import BORROWED, LOAN, DeviceBudget, Plan, ScheduledVariant, Ticket

# Of the sets of peers of one size, this many are compared. Those with the largest peers come first.
_MAX_PEER_SETS = 32


class PoolDivision(NamedTuple):
    division: Division
    # The devices that take its layers, in order.
    devices: tuple[DeviceBudget, ...]


def pool_divisions(
    variant: ScheduledVariant, tiers: Sequence[Tier], ledger: Ledger, tokens: int
) -> list[PoolDivision]:
    """The ways to divide a variant among the fewest machines that hold it."""

    def room(name: str) -> int:
        return ledger.pools[name].capacity - ledger.pools[name].pinned

    by_peer = _usable_devices(variant, ledger) if variant.spec.may_borrow else {}
    best = next((tier for tier in tiers if tier.kind != CPU), Tier(CPU, ()))
    cards = best.devices[:1] if best.shared else best.devices
    card_rooms = tuple(variant.capped(card.id, room(card.id)) for card in cards)
    host_room = room(CPU) - variant.spec.borrowing_bytes
    peers = sorted(by_peer.values(), key=lambda devices: -sum(room(d.id) for d in devices))
    for count in range(1, len(peers) + 1):
        found = []
        for chosen in itertools.islice(itertools.combinations(peers, count), _MAX_PEER_SETS):
            # Cards come last, where the output layer is.
            in_order = sorted(chosen, key=lambda devices: devices[-1].is_card)
            borrowed = tuple(itertools.chain(*in_order))
            theirs = tuple(BorrowedRoom(room(device.id), device.is_card) for device in borrowed)
            rooms = Rooms(card_rooms, host_room, best.shared, theirs)
            division = divide_in_pool(needs_of(variant.spec, len(cards), tokens), rooms)
            if division:
                devices = (*cards, *borrowed)
                found.append(PoolDivision(division, tuple(devices[at] for at in division.cards)))
        if found:
            return found
    return []


def _usable_devices(variant: ScheduledVariant, ledger: Ledger) -> dict[str, list[DeviceBudget]]:
    by_peer: dict[str, list[DeviceBudget]] = {}
    for device in sorted(_borrowed(ledger), key=lambda device: device.is_card):
        if variant.spec.engine not in device.refusals:
            by_peer.setdefault(peer_of(device.id), []).append(device)
    return by_peer


def _borrowed(ledger: Ledger) -> Iterator[DeviceBudget]:
    return (device for device in ledger.devices.values() if device.kind == BORROWED)


def plan_borrowing(
    variant: ScheduledVariant,
    tiers: Sequence[Tier],
    tokens: int,
    ticket: Ticket,
    ledger: Ledger,
    promises: Promises,
    no_room: InfermuxError,
) -> Plan | InfermuxError | float | None:
    """Plan a variant for which this machine has `no_room`.

    Returns a plan; an error; the window if it is too small for `tokens`; or None to wait.
    """
    if (backoff := variant.backoff.get(BORROWED)) and ticket.arrived < backoff.until:
        return backoff.error
    found = pool_divisions(variant, tiers, ledger, tokens)
    if not (found := found or pool_divisions(variant, tiers, ledger, 0)):
        return _why_not(variant, ledger, no_room)
    if tokens >= (window := max(variant.spec.window(one.division.context) for one in found)):
        return window
    plans = []
    for division, devices in found:
        names = tuple(device.id for device in devices)
        claims = dict(zip(names, division.sizes, strict=True))
        claims[CPU] = division.host + variant.spec.borrowing_bytes
        claims[CPU] += sum(claims[device.id] for device in devices if device.shared)
        victims = choose_victims(variant, BORROWED, names, claims, ledger, promises)
        if victims is not None and tokens < division.context:
            plan = Plan(variant, BORROWED, names, division.context, claims, victims)
            plan.split, plan.tier = division.split, len(tiers)
            plans.append(plan)
    best = min(plans, key=lambda plan: _cost(plan, ledger), default=None)
    return _unless_waiting_already(best, variant, ticket, ledger, promises)


def _cost(plan: Plan, ledger: Ledger) -> tuple[bool, int, int, int, float]:
    """In order: having to wait, the layers on cards, the context, evictions, and the delay."""
    assert plan.split
    devices = [ledger.devices[name] for name in plan.devices]
    layers = zip(devices, plan.split.gpu_layers, strict=True)
    on_cards = sum(count for device, count in layers if device.kind != BORROWED or device.is_card)
    delays = {peer_of(device.id): device.round_trip_seconds for device in devices}
    return plan.blocked, -on_cards, -(plan.context or 0), len(plan.victims), sum(delays.values())


def _unless_waiting_already(
    plan: Plan | None, variant: ScheduledVariant, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | None:
    """Keep the ticket's earlier plan if the new one must wait too, so the same victims drain."""
    previous, anywhere = ticket.plan, Tier("", tuple(ledger.devices.values()))
    if (plan and not plan.blocked) or not previous or previous.variant is not variant:
        return plan
    return previous if still_works(previous, anywhere, ledger, promises) else plan


def _why_not(variant: ScheduledVariant, ledger: Ledger, no_room: InfermuxError) -> InfermuxError:
    engine, problems = variant.spec.engine, ledger.peer_problems
    reasons = [f"Not {peer}: {error}" for peer, error in problems.items()]
    refusing = (device for device in _borrowed(ledger) if engine in device.refusals)
    reasons += [f"Not {device.id}: {device.refusals[engine]}" for device in refusing]
    if usable := list(itertools.chain(*_usable_devices(variant, ledger).values())):
        sizes = ", ".join(f"{format_size(device.capacity)} on {device.id}" for device in usable)
        reasons.insert(0, f"Nor does it fit with what can be borrowed: {sizes}.")
    may_return = any(error.status >= 500 for error in (no_room, *problems.values()))
    kind = NoDevice if may_return else ModelTooLarge
    return kind(" ".join([no_room.cause, *reasons]), "" if problems else no_room.remedy)


def plan_loan(
    loan: ScheduledVariant, ticket: Ticket, ledger: Ledger, promises: Promises
) -> Plan | InfermuxError | None:
    """Plan to reserve exactly the bytes that another gateway has asked for."""
    if backoff := loan.backoff.get(LOAN):
        return backoff.error
    claims = dict(loan.spec.loan_claims)
    for name, size in claims.items():
        pool, device = ledger.pools.get(name), ledger.devices.get(name)
        if not (pool and device) or loan.spec.build in device.refusals:
            return NoDevice(f"It cannot lend {name} now.")
        if size > (room := max(pool.capacity - pool.pinned, 0)):
            return NoDevice(f"It can lend {format_size(room)} of {name}, not {format_size(size)}.")
    victims = choose_victims(loan, LOAN, loan.spec.devices, claims, ledger, promises)
    plan = None if victims is None else Plan(loan, LOAN, loan.spec.devices, None, claims, victims)
    return _unless_waiting_already(plan, loan, ticket, ledger, promises)
