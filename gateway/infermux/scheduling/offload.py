"""Plans that split a model, and what is learnt when one runs out of memory."""

from dataclasses import replace

from infermux.core.devices import CPU
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.placement import Promises, cost_among, victims_for
from infermux.scheduling.splitting import USEFUL_CONTEXT, Division, Needs, divide
from infermux.scheduling.state import Instance, LoadSpec, Plan, ScheduledVariant

# After running out of memory, a load keeps this share of what it had on each card, so many times.
_KEPT, _RETRIES = 0.8, 3
# A split beside models that are at work must get this share of the layers onto the cards.
_LEAST_BESIDE = 0.25
# An idle split is unloaded once a new one would hold this much more on the cards.
_WORTH_RELOADING = 1.25


def can_split(spec: LoadSpec, tier: Tier) -> bool:
    """A device that draws on system memory gains nothing from it, unless the user asks."""
    offload = spec.offload
    return bool(offload and tier.kind not in (CPU, "") and (offload.manual or not tier.shared))


def division(
    variant: ScheduledVariant,
    tier: Tier,
    ledger: Ledger,
    tokens: int = 0,
    beside: Promises | None = None,
) -> Division | None:
    """In the room that all but pinned instances leave, or else `beside` those that are at work."""

    def room(name: str) -> int:
        pool = ledger.pools[name]
        if beside is None:
            return pool.capacity - pool.pinned
        staying = (i for i in pool.instances if i.pinned or i.busy or i in beside.taken)
        return pool.capacity - sum(i.claims[name] for i in staying) - beside.incoming.get(name, 0)

    rooms = tuple(variant.capped(device.id, room(device.id)) for device in tier.devices)
    needs = _needs(variant.spec, len(rooms), tokens)
    if beside:
        # It would be left with a tiny window long after the others had gone.
        needs = needs._replace(least=max(needs.least, min(needs.most, USEFUL_CONTEXT)))
    found = divide(needs, rooms, room(CPU))
    if found and tier.shared and found.host + sum(found.sizes) > room(CPU):
        return None
    if found and beside:
        on_cards = sum(found.split.gpu_layers)
        return found if on_cards >= _LEAST_BESIDE * (on_cards + found.split.cpu_layers) else None
    return found


def _needs(spec: LoadSpec, cards: int, tokens: int) -> Needs:
    assert spec.offload
    most = 1 if spec.spread == "none" else spec.device_count or len(spec.offload.shares) or cards
    counts = range(spec.device_count or 1, most + 1)
    return Needs(spec.offload, spec.slots, spec.least_context, spec.context or 0, tokens, counts)


def place_split(
    variant: ScheduledVariant,
    tier: Tier,
    found: Division,
    tokens: int,
    ledger: Ledger,
    promises: Promises,
) -> Plan | None:
    """The least disruptive plan that is as good as `found`, or None if the room is promised."""
    options, count = [(tier, found)], len(found.cards)
    if count < len(tier.devices):
        pools = ledger.pools
        # Runs of neighbours by size and by free memory, where every subset would be too many.
        by_size = sorted(tier.devices, key=lambda device: device.capacity)
        by_free = sorted(tier.devices, key=lambda d: d.capacity - pools[d.id].reserved)
        runs = {
            frozenset(device.id for device in order[start : start + count]): None
            for order in (by_size, by_free)
            for start in range(len(order) - count + 1)
        }
        for names in runs:
            some = replace(tier, devices=tuple(d for d in tier.devices if d.id in names))
            other = division(variant, some, ledger, tokens)
            if other and _in_ram(other) <= _in_ram(found) and tokens < other.context:
                options.append((some, other))
    plans = []
    for among, one in options:
        devices = tuple(among.devices[card].id for card in one.cards)
        claims = dict(zip(devices, one.sizes, strict=True))
        claims[CPU] = one.host + sum(one.sizes) * tier.shared
        victims = victims_for(variant, tier.kind, devices, claims, ledger, promises)
        if victims is not None:
            plans.append(Plan(variant, tier.kind, devices, one.context, claims, victims))
            plans[-1].split, plans[-1].tier = one.split, tier.rank
    return min(plans, key=cost_among(variant, tier, ledger), default=None)


def _in_ram(found: Division) -> tuple[int, int]:
    return found.split.cpu_layers, found.split.cpu_experts


def is_cramped(instance: Instance, ledger: Ledger) -> bool:
    """Whether memory that is now free would take much more of a split, with the same context."""
    variant, context = instance.variant, instance.context or 0

    def room(name: str) -> int:
        pool = ledger.pools[name]
        return variant.capped(name, pool.capacity - pool.reserved + instance.claims[name])

    if not (offload := variant.spec.offload):
        return False
    rooms = tuple(map(room, instance.devices))
    needs = _needs(variant.spec, len(rooms), 0)._replace(least=context, most=context)
    if not (found := divide(needs, rooms, room(CPU))):
        return False
    held = sum(instance.claims[name] for name in instance.devices)
    return not (found.split.partial or offload.manual) or sum(found.sizes) > held * _WORTH_RELOADING


def retries_with_less(instance: Instance, ledger: Ledger) -> bool | None:
    """Note a load that ran out of memory and has left the ledger.

    False when it is time to stop, and None if less on the cards is not what to try.
    """
    variant, pools = instance.variant, [ledger.pools[name] for name in instance.devices]
    if variant.retries == _RETRIES:
        # The cards were not the cause.
        variant.retries, variant.caps = 0, {}
        return False
    idle = (i for pool in pools for i in pool.instances if not (i.busy or i.pinned))
    if any(idle) and not variant.ran_out.get(instance.kind):
        return None
    variant.retries += 1
    if not ledger.fits(instance.claims):
        # The probe since has shown that another program took the room.
        return True
    before = variant.caps
    variant.caps = before | {d: int(instance.claims[d] * _KEPT) for d in instance.devices}
    cards = Tier(instance.kind, tuple(ledger.devices[name] for name in instance.devices))
    if division(variant, cards, ledger):
        return True
    variant.caps = before if variant.retries == 1 else {}
    variant.retries = 0
    return None
