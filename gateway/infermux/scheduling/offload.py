"""Plans that split a model, and what is learnt when one runs out of memory."""

from infermux.core.devices import CPU
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.placement import Promises, victims_for
from infermux.scheduling.splitting import Division, Needs, divide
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

    rooms = tuple(room(d.id) - variant.withheld.get(d.id, 0) for d in tier.devices)
    found = divide(_needs(variant.spec, len(rooms), tokens), rooms, room(CPU))
    if found and tier.shared and found.host + sum(found.sizes) > room(CPU):
        return None
    if found and beside:
        on_cards = sum(found.split.gpu_layers)
        return found if on_cards >= _LEAST_BESIDE * (on_cards + found.split.cpu_layers) else None
    return found


def _needs(spec: LoadSpec, cards: int, tokens: int) -> Needs:
    assert spec.offload
    most = 1 if spec.spread == "none" else spec.device_count or cards
    counts = range(spec.device_count or 1, most + 1)
    return Needs(spec.offload, spec.slots, spec.least_context, spec.context or 0, tokens, counts)


def place_split(
    variant: ScheduledVariant, tier: Tier, found: Division, ledger: Ledger, promises: Promises
) -> Plan | None:
    """None if older requests have been promised the room."""
    devices = tuple(tier.devices[card].id for card in found.cards)
    sizes = zip(devices, found.sizes, strict=True)
    claims = {name: size + variant.withheld.get(name, 0) for name, size in sizes}
    claims[CPU] = found.host + sum(found.sizes) * tier.shared
    victims = victims_for(variant, tier.kind, devices, claims, ledger, promises)
    if victims is None:
        return None
    return Plan(
        variant, tier.kind, devices, found.context, claims, victims, None, found.split, tier.rank
    )


def is_cramped(instance: Instance, ledger: Ledger) -> bool:
    """Whether memory that is now free would take much more of a split, with the same context."""
    variant, context = instance.variant, instance.context or 0

    def room(name: str) -> int:
        return ledger.pools[name].capacity - ledger.pools[name].reserved + instance.claims[name]

    rooms = tuple(room(name) - variant.withheld.get(name, 0) for name in instance.devices)
    needs = _needs(variant.spec, len(rooms), 0)._replace(least=context, most=context)
    found = divide(needs, rooms, room(CPU))
    held = sum(instance.claims[name] - variant.withheld.get(name, 0) for name in instance.devices)
    return bool(found and (not found.split.partial or sum(found.sizes) > held * _WORTH_RELOADING))


def retries_with_less(instance: Instance, ledger: Ledger) -> bool:
    """Note a load that ran out of memory and has left the ledger. False when it is time to stop."""
    variant = instance.variant
    if variant.retries == _RETRIES:
        # The cards were not the cause.
        variant.retries, variant.withheld = 0, {}
        return False
    variant.retries += 1
    free = {d: ledger.pools[d].capacity - ledger.pools[d].reserved for d in instance.devices}
    # Otherwise the probe since has shown that another program took the room.
    if all(instance.claims[name] <= room for name, room in free.items()):
        for name, room in free.items():
            held = instance.claims[name] - variant.withheld.get(name, 0)
            variant.withheld[name] = room - int(held * _KEPT)
    return True
