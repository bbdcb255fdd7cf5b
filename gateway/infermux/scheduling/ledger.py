"""The memory reserved on each device, across all engines."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from infermux.core.devices import CPU
from infermux.core.errors import InfermuxError, NoDevice
from infermux.scheduling.state import BORROWED, DeviceBudget, Instance, LoadSpec


@dataclass(frozen=True, slots=True)
class Tier:
    """Devices that are equally good for a variant: of one kind, and all discrete or all shared."""

    kind: str
    devices: tuple[DeviceBudget, ...]
    # The index among the variant's tiers, best first.
    rank: int = 0

    @property
    def shared(self) -> bool:
        return bool(self.devices) and self.devices[0].shared


class Room(NamedTuple):
    """The bytes that a device could give a variant if only pinned instances stayed."""

    size: int
    device: DeviceBudget


@dataclass(slots=True)
class Pool:
    budget: int = 0
    capacity: int = 0
    # Bytes are reserved from the start of a load until its instance has exited.
    reserved: int = 0
    pinned: int = 0
    instances: list[Instance] = field(default_factory=list)

    @property
    def free(self) -> int:
        return self.capacity - self.reserved


class Ledger:
    def __init__(self) -> None:
        self.devices: dict[str, DeviceBudget] = {}
        # A device that vanishes keeps its pool, for the instances that are still on it.
        self.pools: dict[str, Pool] = {CPU: Pool()}
        self._tiers: dict[object, list[Tier] | NoDevice] = {}
        # A cache for `sizing.lay_out`, cleared when the devices or the pinned instances change.
        self.rooms: dict[object, list[Room]] = {}
        # Why each gateway that should lend devices does not.
        self.peer_problems: Mapping[str, InfermuxError] = {}

    @property
    def has_peers(self) -> bool:
        return bool(self.peer_problems) or any(d.kind == BORROWED for d in self.devices.values())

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
        return all(size <= self.pools[name].free for name, size in claims.items() if size)

    def tiers(
        self, engine: str, wanted: tuple[str, ...], ordered: bool = True
    ) -> list[Tier] | NoDevice:
        """Group the `wanted` kinds and ids that an engine can use into tiers, best first."""
        if (found := self._tiers.get(key := (engine, wanted, ordered))) is None:
            found = self._tiers[key] = self._find_tiers(engine, wanted, ordered)
        return found

    def tiers_of(self, spec: LoadSpec) -> list[Tier] | NoDevice:
        return self.tiers(spec.build, spec.devices, spec.ordered)

    def _find_tiers(
        self, engine: str, wanted: Sequence[str], ordered: bool
    ) -> list[Tier] | NoDevice:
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
