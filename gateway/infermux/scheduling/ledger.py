"""The one account of memory, across all engines."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from infermux.core.devices import CPU
from infermux.core.errors import NoDevice
from infermux.scheduling.state import DeviceBudget, Instance, LoadSpec


@dataclass(frozen=True, slots=True)
class Tier:
    """Devices that are equally good for a variant: of one kind, and all discrete or all shared."""

    kind: str
    devices: tuple[DeviceBudget, ...]
    # Its place among the variant's tiers.
    rank: int = 0

    @property
    def shared(self) -> bool:
        return bool(self.devices) and self.devices[0].shared


# Best first.
Tiers = list[Tier]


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
        self._tiers: dict[object, Tiers | NoDevice] = {}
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

    def tiers(self, engine: str, wanted: tuple[str, ...], ordered: bool = True) -> Tiers | NoDevice:
        """The devices that an engine can use now, among the `wanted` kinds and ids."""
        if (found := self._tiers.get(key := (engine, wanted, ordered))) is None:
            found = self._tiers[key] = self._find_tiers(engine, wanted, ordered)
        return found

    def tiers_of(self, spec: LoadSpec) -> Tiers | NoDevice:
        return self.tiers(spec.build, spec.devices, spec.ordered)

    def _find_tiers(self, engine: str, wanted: Sequence[str], ordered: bool) -> Tiers | NoDevice:
        if not wanted:
            return [Tier("", ())]
        groups: dict[tuple[str, bool], dict[str, DeviceBudget]] = {}
        refusals: dict[str, str] = {}
        for name in wanted:
            for device in sorted(self.devices.values(), key=lambda device: device.shared):
                if name not in (device.id, device.kind):
                    continue
                if reason := device.refusals.get(engine):
                    refusals[device.id] = reason
                else:
                    groups.setdefault((device.kind, device.shared), {})[device.id] = device
        order = list(groups)
        if not ordered:
            # A discrete card goes before any shared device, and the CPU keeps its place.
            runs = itertools.groupby(order, key=lambda key: key[0] == CPU)
            order = [key for _, run in runs for key in sorted(run, key=lambda key: key[1])]
        if order:
            return [Tier(k[0], tuple(groups[k].values()), rank) for rank, k in enumerate(order)]
        if refusals:
            return NoDevice(" ".join(f"Not {name}: {reason}" for name, reason in refusals.items()))
        return NoDevice(
            f"There is no {' or '.join(wanted)} device.", "`infermux devices` lists what there is."
        )
