"""How much of each device's budget is really free, given what other programs hold."""

from collections.abc import Mapping

from infermux.config.schema import DeviceConfig
from infermux.core.devices import CPU
from infermux.fleet.inventory import DISABLED, Inventory, KnownDevice
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.state import ANY_ENGINE, DeviceBudget


class DeviceBudgets:
    def __init__(self, inventory: Inventory, ledger: Ledger) -> None:
        self._inventory = inventory
        self._ledger = ledger
        # By device id: the bytes that other programs held at the last probe.
        self._others_bytes: dict[str, int] = {}

    async def probe(self, settings: Mapping[str, DeviceConfig]) -> list[DeviceBudget]:
        # An instance may exit while a probe runs, and its memory must not count as someone else's.
        reserved = {name: pool.reserved for name, pool in self._ledger.pools.items()}
        await self._inventory.refresh(settings)
        return [
            self._budget(known, reserved.get(name, 0))
            for name, known in self._inventory.known.items()
        ]

    def _budget(self, known: KnownDevice, reserved_before: int) -> DeviceBudget:
        device = known.device
        pool = self._ledger.pools.get(device.id)
        ours = max(reserved_before, pool.reserved if pool else 0)
        if device.ours is not None:
            ours = device.ours + (self._reserved_on_shared_devices() if device.id == CPU else 0)
        others = max((device.used or 0) - ours, 0)
        if pool and any(instance.state == "loading" for instance in pool.instances):
            # A load has not yet used all that it reserved, so `others` would come out too low.
            others = max(others, self._others_bytes.get(device.id, 0))
        self._others_bytes[device.id] = others
        capacity = max(min(known.budget, device.memory - others), 0)
        refusals = known.refusals | ({} if known.enabled else {ANY_ENGINE: DISABLED})
        return DeviceBudget(device.id, device.kind, known.budget, capacity, device.shared, refusals)

    def _reserved_on_shared_devices(self) -> int:
        """Return the system memory that drivers hold for us, which no process is charged with."""
        shared = (name for name, device in self._ledger.devices.items() if device.shared)
        return sum(self._ledger.pools[name].reserved for name in shared)
