"""Plans that split a model, and retrying a split that ran out of memory."""

from dataclasses import replace

from infermux.core.devices import CPU
from infermux.scheduling.ledger import Ledger, Tier
from infermux.scheduling.placement import Promises, choose_victims, neighbours, plan_cost
from infermux.scheduling.splitting import USEFUL_CONTEXT, Division, Needs, divide
from infermux.scheduling.state import Instance, LoadSpec, Plan, ScheduledVariant

# Each retry after running out of memory puts this share of the previous bytes on each card.
_RETRY_SHARE = 0.8
_MAX_RETRIES = 3
# A split beside busy instances must get this share of the layers onto the cards.
_MIN_CARD_SHARE_BESIDE = 0.25
# An idle split is unloaded once a new one would put this many times the bytes on the cards.
_MIN_RELOAD_GAIN = 1.25


def can_split(spec: LoadSpec, tier: Tier) -> bool:
    """Whether to split on this tier. A shared device gains nothing, so only if the user asks."""
    offload = spec.offload
    return bool(offload and tier.kind not in (CPU, "") and (offload.manual or not tier.shared))


def find_division(
    variant: ScheduledVariant,
    tier: Tier,
    ledger: Ledger,
    tokens: int = 0,
    beside: Promises | None = None,
) -> Division | None:
    """Divide a variant's layers within the room that pinned instances leave.

    With `beside`, busy instances and the room promised to older requests are left alone too.
    """

    def room(name: str) -> int:
        pool = ledger.pools[name]
        if beside is None:
            return pool.capacity - pool.pinned
        staying = (i for i in pool.instances if i.pinned or i.busy or i in beside.taken)
        return pool.capacity - sum(i.claims[name] for i in staying) - beside.incoming.get(name, 0)

    rooms = tuple(variant.capped(device.id, room(device.id)) for device in tier.devices)
    needs = needs_of(variant.spec, len(rooms), tokens)
    if beside:
        # Otherwise the instance would keep a tiny window long after the busy ones had gone.
        useful = min(needs.max_context, USEFUL_CONTEXT)
        needs = needs._replace(min_context=max(needs.min_context, useful))
    found = divide(needs, rooms, room(CPU))
    if found and tier.shared and found.host + sum(found.sizes) > room(CPU):
        return None
    if found and beside:
        on_cards = sum(found.split.gpu_layers)
        if on_cards < _MIN_CARD_SHARE_BESIDE * (on_cards + found.split.cpu_layers):
            return None
    return found


def needs_of(spec: LoadSpec, cards: int, tokens: int) -> Needs:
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
        by_size = sorted(tier.devices, key=lambda device: device.capacity)
        by_free = sorted(tier.devices, key=lambda device: ledger.pools[device.id].free)
        runs = dict.fromkeys(
            frozenset(device.id for device in run) for run in neighbours(count, by_size, by_free)
        )
        for names in runs:
            some = replace(tier, devices=tuple(d for d in tier.devices if d.id in names))
            other = find_division(variant, some, ledger, tokens)
            if other and _in_ram(other) <= _in_ram(found) and tokens < other.context:
                options.append((some, other))
    plans = []
    for among, one in options:
        devices = tuple(among.devices[card].id for card in one.cards)
        claims = dict(zip(devices, one.sizes, strict=True))
        claims[CPU] = one.host + sum(one.sizes) * tier.shared
        victims = choose_victims(variant, tier.kind, devices, claims, ledger, promises)
        if victims is not None:
            plan = Plan(variant, tier.kind, devices, one.context, claims, victims)
            plans.append(replace(plan, split=one.split, tier=tier.rank))
    return min(plans, key=plan_cost(variant, tier, ledger), default=None)


def _in_ram(found: Division) -> tuple[int, int]:
    return found.split.cpu_layers, found.split.cpu_experts


def is_cramped(instance: Instance, ledger: Ledger) -> bool:
    """Whether a reload, with the same context, would put much more of a split on its cards."""
    variant, context = instance.variant, instance.context or 0

    def room(name: str) -> int:
        return variant.capped(name, ledger.pools[name].free + instance.claims[name])

    if not (offload := variant.spec.offload):
        return False
    rooms = tuple(map(room, instance.devices))
    needs = needs_of(variant.spec, len(rooms), 0)._replace(min_context=context, max_context=context)
    if not (found := divide(needs, rooms, room(CPU))):
        return False
    held = sum(instance.claims[name] for name in instance.devices)
    return not (found.split.partial or offload.manual) or sum(found.sizes) > held * _MIN_RELOAD_GAIN


def retry_with_less(instance: Instance, ledger: Ledger) -> bool | None:
    """After a load ran out of memory and left the ledger, lower the variant's caps on its cards.

    Returns True to retry, False to give up, or None if less on the cards is not the thing to try.
    """
    variant, pools = instance.variant, [ledger.pools[name] for name in instance.devices]
    if variant.retries == _MAX_RETRIES:
        # The cards were not the cause.
        variant.retries, variant.caps = 0, {}
        return False
    idle = (i for pool in pools for i in pool.instances if not (i.busy or i.pinned))
    if any(idle) and not variant.ran_out.get(instance.kind):
        return None
    variant.retries += 1
    if not ledger.fits(instance.claims):
        # A later probe has shown that another program took the memory.
        return True
    before = variant.caps
    variant.caps = before | {d: int(instance.claims[d] * _RETRY_SHARE) for d in instance.devices}
    cards = Tier(instance.kind, tuple(ledger.devices[name] for name in instance.devices))
    if find_division(variant, cards, ledger):
        return True
    variant.caps = before if variant.retries == 1 else {}
    variant.retries = 0
    return None
