"""The one account of memory, across all engines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from infermux.core.devices import CPU
from infermux.core.errors import NoDevice
from infermux.scheduling.state import DeviceBudget, Instance

# The devices of each kind that a variant may use, best kind first.
Tiers = dict[str, list[DeviceBudget]]


@dataclass(slots=True)
class Pool:
    budget: int = 0
    capacity: int = 0
    # Bytes are reserved from the start of a load until its instance has exited.
    reserved: int = 0
    pinned: int = 0
    instances: list[Instance] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.devices: dict[str, DeviceBudget] = {}
        # A device that vanishes keeps its pool, for the instances that are still on it.
        self.pools: dict[str, Pool] = {CPU: Pool()}
        self._tiers: dict[tuple[str, tuple[str, ...]], Tiers | NoDevice] = {}
        # For sizing to keep what holds until a device or a pin changes.
        self.rooms: dict[object, list[tuple[int, DeviceBudget]]] = {}

    def set_devices(self, devices: Iterable[DeviceBudget]) -> None:
        self.devices = {device.id: device for device in devices}
        self._tiers.clear()
        self.rooms.clear()
        for pool in self.pools.values():
            pool.budget = pool.capacity = 0
        for device in self.devices.values():
            pool = self.pools.setdefault(device.id, Pool())
            pool.budget, pool.capacity = device.budget, device.capacity

    def add(self, instance: Instance) -> None:
        if instance.pinned:
            self.rooms.clear()
        for name, size in instance.claims.items():
            pool = self.pools[name]
            pool.reserved += size
            pool.pinned += size * instance.pinned
            pool.instances.append(instance)

    def remove(self, instance: Instance) -> None:
        if instance.pinned:
            self.rooms.clear()
        for name, size in instance.claims.items():
            pool = self.pools[name]
            pool.reserved -= size
            pool.pinned -= size * instance.pinned
            pool.instances.remove(instance)

    def resize(self, instance: Instance, claims: dict[str, int]) -> None:
        self.remove(instance)
        instance.claims = claims
        self.add(instance)

    def fits(self, claims: dict[str, int]) -> bool:
        pools = self.pools
        return all(
            pools[n].reserved + size <= pools[n].capacity for n, size in claims.items() if size
        )

    def tiers(self, engine: str, wanted: tuple[str, ...]) -> Tiers | NoDevice:
        """The devices that an engine can use now, among the `wanted` kinds and ids."""
        if (found := self._tiers.get((engine, wanted))) is None:
            found = self._tiers[engine, wanted] = self._find_tiers(engine, wanted)
        return found

    def _find_tiers(self, engine: str, wanted: Sequence[str]) -> Tiers | NoDevice:
        if not wanted:
            return {"": []}
        tiers: Tiers = {}
        refusals: dict[str, str] = {}
        for name in wanted:
            for device in self.devices.values():
                if name not in (device.id, device.kind):
                    continue
                if reason := device.refusals.get(engine):
                    refusals[device.id] = reason
                elif device not in tiers.setdefault(device.kind, []):
                    tiers[device.kind].append(device)
        if tiers:
            return tiers
        if refusals:
            return NoDevice(" ".join(f"Not {name}: {reason}" for name, reason in refusals.items()))
        return NoDevice(
            f"There is no {' or '.join(wanted)} device.", "`infermux devices` lists what there is."
        )
