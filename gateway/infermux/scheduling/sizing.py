"""Sizes an instance on one tier: its context, its number of cards and the bytes to reserve."""

from collections.abc import Sequence
from dataclasses import dataclass

from infermux.core.devices import CPU
from infermux.core.errors import ModelTooLarge, NoDevice
from infermux.core.units import format_size
from infermux.scheduling.ledger import Ledger, Room, Tier
from infermux.scheduling.splitting import CONTEXT_STEP
from infermux.scheduling.state import DeviceBudget, LoadSpec, ScheduledVariant

# After running out of memory, a variant is taken to be this much larger.
_OUT_OF_MEMORY_FACTOR = 1.25
# The largest window on an NPU, unless the config sets one. An NPU compiles for its whole window
# and allocates all of it, so a larger one slows the load and every prompt.
_MAX_NPU_CONTEXT = 8192


@dataclass(slots=True)
class Layout:
    spec: LoadSpec
    cards: int
    # Largest first.
    rooms: list[Room]
    # The bytes that the first `cards` rooms hold together.
    largest: int = 0
    # The variant's bytes without its KV cache, and the safety factor on the total.
    base: int = 0
    factor: float = 1

    @property
    def context(self) -> int | None:
        """The largest context that fits."""
        return self.sized(self.largest)[0] if self.cards else self.spec.context

    @property
    def min_room(self) -> int:
        """The fewest bytes of room that the variant can load in."""
        return min(self.base + self.spec.memory.per_token * self.spec.least_context, self.largest)

    def sized(self, room: int) -> tuple[int | None, int]:
        """The largest context that fits in `room`, and the bytes that the instance then takes."""
        context, per_token = self.spec.context, self.spec.memory.per_token
        if context and self.rooms and self.rooms[0].device.kind == "npu":
            # An explicit `context` in the config is also `least_context`, so it is not cut.
            context = min(context, max(_MAX_NPU_CONTEXT, self.spec.least_context))
        if context and per_token:
            fit = int(room / self.factor - self.base) // per_token
            if fit < context:
                context = max(fit - fit % CONTEXT_STEP, self.spec.least_context)
        return context, min(int((self.base + per_token * (context or 0)) * self.factor), room)


def estimated_base(variant: ScheduledVariant) -> int:
    """The estimated bytes, without the KV cache and the per-device and host overheads."""
    return variant.spec.memory.fixed + variant.spec.memory.per_slot * variant.spec.slots


def lay_out(variant: ScheduledVariant, tier: Tier, ledger: Ledger) -> Layout | None:
    """Find the fewest cards that hold the whole variant with its smallest context."""
    kind, devices = tier.kind, tier.devices
    if not devices:
        return Layout(variant.spec, 0, [])
    spec = variant.spec
    overheads = spec.memory.host, spec.memory.per_device, *variant.caps.items()
    key = spec.build, spec.devices, kind, tier.shared, overheads
    if (rooms := ledger.rooms.get(key)) is None:
        rooms = ledger.rooms[key] = _rooms(variant, devices, ledger, others=True, pinned=True)
    return _fit_rooms(variant, kind, rooms)


def _rooms(
    variant: ScheduledVariant,
    devices: Sequence[DeviceBudget],
    ledger: Ledger,
    *,
    others: bool,
    pinned: bool,
) -> list[Room]:
    """Each device's room, less what `others` (programs) and `pinned` instances hold, if asked."""

    def available(name: str) -> int:
        pool = ledger.pools[name]
        return (pool.capacity if others else pool.budget) - pool.pinned * pinned

    memory = variant.spec.memory
    system = available(CPU) - memory.host
    if memory.host and system < 0:
        return []
    rooms = []
    for device in devices:
        if device.kind == CPU:
            size = system
        else:
            own = variant.capped(device.id, available(device.id))
            size = (min(own, system) if device.shared else own) - memory.per_device
        rooms.append(Room(size, device))
    # The sort is stable, so equal cards stay in the config's order.
    return sorted(rooms, key=lambda room: -room.size)


def _fit_rooms(variant: ScheduledVariant, kind: str, rooms: list[Room]) -> Layout | None:
    spec, per_token = variant.spec, variant.spec.memory.per_token
    estimate = estimated_base(variant)
    base = variant.learned.get(kind, estimate)
    least = per_token * spec.least_context
    # A variant with an `Offload` is spread by its layers, in `splitting`, and not in proportion.
    spreads = spec.spread != "none" and kind != CPU and not spec.offload
    fewest = 1 if kind == CPU else spec.device_count or 1
    most = fewest if spec.device_count or not spreads else len(rooms)
    if spec.card_counts and not spec.device_count:
        most = max(count for count in (1, *spec.card_counts) if count <= max(most, 1))
    for cards in range(fewest, min(most, len(rooms)) + 1):
        if cards > 1 and not spreads:
            break
        if spec.card_counts and cards not in spec.card_counts:
            continue
        total = combined_room(spec.spread, rooms[:cards])
        # A measurement may be too high, and must not rule out the load that would correct it.
        if total < least + (base if cards < most else min(base, estimate)):
            continue
        return Layout(
            spec, cards, rooms, total, base, _OUT_OF_MEMORY_FACTOR if kind in variant.ran_out else 1
        )
    return None


def combined_room(spread: str, rooms: Sequence[Room]) -> int:
    """The bytes that these devices hold together."""
    if len(rooms) == 1:
        return rooms[0].size
    smallest = min(room for room, _ in rooms)
    if spread == "even" or smallest < 0 or any(device.shared for _, device in rooms[1:]):
        return smallest * (len(rooms) if spread == "even" else 1)
    return sum(room for room, _ in rooms)


def claims_on(variant: ScheduledVariant, size: int, rooms: Sequence[Room]) -> dict[str, int]:
    """The bytes to reserve by pool: `size` divided among the devices, plus the overheads."""
    spec, memory = variant.spec, variant.spec.memory
    claims = {CPU: memory.host} if memory.host else {}
    whole = sum(room for room, _ in rooms) or 1
    for room, device in rooms:
        share = size // len(rooms) if spec.spread == "even" else size * room // whole
        if device.kind != CPU:
            share = claims[device.id] = share + memory.per_device
        if device.kind == CPU or device.shared:
            claims[CPU] = claims.get(CPU, 0) + share
    return claims


def why_no_room(variant: ScheduledVariant, tier: Tier, ledger: Ledger) -> ModelTooLarge | NoDevice:
    """The error that explains why `lay_out` found no layout."""
    kind, devices = tier.kind, tier.devices
    spec, memory = variant.spec, variant.spec.memory
    if kind != CPU and (wanted := spec.device_count or 1) > 1:
        if spec.spread == "none" or wanted not in (spec.card_counts or (wanted,)):
            cause = f"The {spec.engine} engine cannot spread it over {wanted} devices."
            return ModelTooLarge(cause, "Remove `device_count`.")
        if wanted > len(devices):
            cause = f"It wants {wanted} {kind} devices, and there are {len(devices)}."
            return NoDevice(cause, "Lower `device_count`.")
    size = estimated_base(variant) + memory.per_token * spec.least_context
    size += memory.host if kind == CPU else memory.per_device
    window = f" with a context of {spec.least_context}" if memory.per_token else ""
    needs = f"It needs {format_size(size)}{window}"
    if kind != CPU and memory.host:
        needs += f", and {format_size(memory.host)} of system memory"

    def fits(*, pinned: bool) -> bool:
        rooms = _rooms(variant, devices, ledger, others=False, pinned=pinned)
        return _fit_rooms(variant, kind, rooms) is not None

    names = ", ".join(device.id for device in devices)
    if fits(pinned=True):
        return NoDevice(
            f"{needs}, but other programs hold too much of {names}.",
            "Stop them, or unload a model that takes more than it reserved.",
        )
    if fits(pinned=False):
        return ModelTooLarge(f"{needs}, but pinned models hold too much of {names}.", "Unpin one.")
    budgets = ", ".join(f"{format_size(device.budget)} on {device.id}" for device in devices)
    return ModelTooLarge(
        f"{needs}; the budget is {budgets}.",
        "Use smaller weights or a smaller `context`, or raise the device's `memory`.",
    )
