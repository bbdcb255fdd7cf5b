"""How large an instance is on one kind of device: its window, its cards and its claims."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from infermux.core.devices import CPU
from infermux.core.errors import ModelTooLarge, NoDevice
from infermux.core.units import format_size
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.state import Seat, Shape, Unit

# After running out of memory, a variant is taken to be this much larger.
HEADROOM = 1.25
_CONTEXT_STEP = 256


@dataclass(slots=True)
class Layout:
    shape: Shape
    cards: int
    # What each device could give, were all but pinned instances gone. Largest first.
    rooms: list[tuple[int, Seat]]
    # What the largest `cards` of them hold together.
    largest: int = 0
    # The bytes without the context, and the margin to allow on the whole.
    base: int = 0
    factor: float = 1

    @property
    def context(self) -> int | None:
        """The largest that it can have."""
        return self.sized(self.largest)[0] if self.cards else self.shape.context

    @property
    def least(self) -> int:
        """The least room that will do."""
        return min(self.base + self.shape.memory.per_token * self.shape.least_context, self.largest)

    def sized(self, room: int) -> tuple[int | None, int]:
        """The largest context that fits in `room`, and the bytes that the instance then takes."""
        context, per_token = self.shape.context, self.shape.memory.per_token
        if context and per_token:
            fit = int(room / self.factor - self.base) // per_token
            if fit < context:
                context = max(fit - fit % _CONTEXT_STEP, self.shape.least_context)
        return context, min(int((self.base + per_token * (context or 0)) * self.factor), room)


def estimated_base(unit: Unit) -> int:
    """The estimate, less what depends on the context or the devices."""
    return unit.shape.memory.fixed + unit.shape.memory.per_slot * unit.shape.slots


def lay_out(unit: Unit, kind: str, seats: Sequence[Seat], ledger: Ledger) -> Layout | None:
    """The fewest cards that hold the variant with its smallest window."""
    if not seats:
        return Layout(unit.shape, 0, [])
    shape = unit.shape
    key = shape.build, shape.devices, kind, shape.memory.host, shape.memory.per_device
    if (rooms := ledger.rooms.get(key)) is None:
        rooms = ledger.rooms[key] = _rooms(unit, seats, ledger, others=True, pinned=True)
    return _lay_out(unit, kind, rooms)


def _rooms(
    unit: Unit, seats: Sequence[Seat], ledger: Ledger, *, others: bool, pinned: bool
) -> list[tuple[int, Seat]]:
    memory, pool = unit.shape.memory, ledger.pools[CPU]
    system = (pool.capacity if others else pool.budget) - pool.pinned * pinned - memory.host
    if memory.host and system < 0:
        return []
    rooms = []
    for seat in seats:
        if seat.kind == CPU:
            rooms.append((system, seat))
        else:
            pool = ledger.pools[seat.id]
            own = (pool.capacity if others else pool.budget) - pool.pinned * pinned
            rooms.append(((min(own, system) if seat.shared else own) - memory.per_device, seat))
    # The sort is stable, so equal cards stay in the config's order.
    rooms.sort(key=itemgetter(0), reverse=True)
    return rooms


def _lay_out(unit: Unit, kind: str, rooms: list[tuple[int, Seat]]) -> Layout | None:
    shape, per_token = unit.shape, unit.shape.memory.per_token
    estimate = estimated_base(unit)
    base = unit.learned.get(kind, estimate)
    least = per_token * shape.least_context
    spreads = shape.spread != "none" and kind != CPU
    fewest = 1 if kind == CPU else shape.device_count or 1
    most = fewest if shape.device_count or not spreads else len(rooms)
    if shape.card_counts and not shape.device_count:
        most = max(count for count in (1, *shape.card_counts) if count <= max(most, 1))
    for cards in range(fewest, min(most, len(rooms)) + 1):
        if cards > 1 and not spreads:
            break
        if shape.card_counts and cards not in shape.card_counts:
            continue
        total = usable(shape.spread, rooms[:cards])
        # A measurement may be too high, and must not rule out the load that would correct it.
        if total < least + (base if cards < most else min(base, estimate)):
            continue
        return Layout(shape, cards, rooms, total, base, HEADROOM if kind in unit.cramped else 1)
    return None


def usable(spread: str, rooms: Sequence[tuple[int, Seat]]) -> int:
    """The bytes that these devices hold together."""
    if len(rooms) == 1:
        return rooms[0][0]
    smallest = min(room for room, _ in rooms)
    if spread == "even" or smallest < 0 or any(seat.shared for _, seat in rooms[1:]):
        return smallest * (len(rooms) if spread == "even" else 1)
    return sum(room for room, _ in rooms)


def claims_on(unit: Unit, size: int, rooms: Sequence[tuple[int, Seat]]) -> dict[str, int]:
    """`size` divided among these devices by their room, with the overheads added."""
    shape, memory = unit.shape, unit.shape.memory
    claims = {CPU: memory.host} if memory.host else {}
    whole = sum(room for room, _ in rooms) or 1
    for room, seat in rooms:
        share = size // len(rooms) if shape.spread == "even" else size * room // whole
        if seat.kind != CPU:
            share = claims[seat.id] = share + memory.per_device
        if seat.kind == CPU or seat.shared:
            claims[CPU] = claims.get(CPU, 0) + share
    return claims


def why_no_room(
    unit: Unit, kind: str, seats: Sequence[Seat], ledger: Ledger
) -> ModelTooLarge | NoDevice:
    """The reason that `lay_out` found nothing."""
    shape, memory = unit.shape, unit.shape.memory
    if kind != CPU and (wanted := shape.device_count or 1) > 1:
        if shape.spread == "none" or wanted not in (shape.card_counts or (wanted,)):
            cause = f"The {shape.engine} engine cannot spread it over {wanted} devices."
            return ModelTooLarge(cause, "Remove `device_count`.")
        if wanted > len(seats):
            cause = f"It wants {wanted} {kind} devices, and there are {len(seats)}."
            return NoDevice(cause, "Lower `device_count`.")
    size = estimated_base(unit) + memory.per_token * shape.least_context
    size += memory.host if kind == CPU else memory.per_device
    window = f" with a context of {shape.least_context}" if memory.per_token else ""
    needs = f"It needs {format_size(size)}{window}"
    if kind != CPU and memory.host:
        needs += f", and {format_size(memory.host)} of system memory"

    def fits(*, pinned: bool) -> bool:
        rooms = _rooms(unit, seats, ledger, others=False, pinned=pinned)
        return _lay_out(unit, kind, rooms) is not None

    names = ", ".join(seat.id for seat in seats)
    if fits(pinned=True):
        return NoDevice(
            f"{needs}, but other programs hold too much of {names}.",
            "Stop them, or unload a model that takes more than it reserved.",
        )
    if fits(pinned=False):
        return ModelTooLarge(f"{needs}, but pinned models hold too much of {names}.", "Unpin one.")
    budgets = ", ".join(f"{format_size(seat.budget)} on {seat.id}" for seat in seats)
    return ModelTooLarge(
        f"{needs}; the budget is {budgets}.",
        "Use smaller weights or a smaller `context`, or raise the device's `memory`.",
    )
