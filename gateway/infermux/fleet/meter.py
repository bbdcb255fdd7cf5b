"""Measuring what an instance really takes, from how much its devices' memory grows."""

import contextlib
from collections.abc import Awaitable, Callable

import psutil

from infermux.core.devices import CPU
from infermux.fleet.inventory import Inventory
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import Instance


class MemoryMeter:
    """Adds up two stretches: the load, and the first reply, which touches the pages.

    Whatever another instance does during one would count as this one's, so that spoils it.
    """

    def __init__(
        self, scheduler: Scheduler, inventory: Inventory, probe: Callable[[], Awaitable[None]]
    ) -> None:
        self._scheduler = scheduler
        self._inventory = inventory
        self._probe = probe
        # The stretch in progress, with the memory in use when it began.
        self._watching: tuple[Instance, int] | None = None
        self._grown: dict[Instance, int] = {}

    async def loading(self, instance: Instance) -> None:
        self.working(instance)
        if instance.devices and instance.variant.spec.memory.measurable and not instance.split:
            await self._refresh(instance)
            self._begin(instance, 0)

    async def loaded(self, instance: Instance) -> None:
        if (grown := await self.end(instance)) is not None:
            self._grown[instance] = grown

    def working(self, instance: Instance) -> None:
        """Note that an instance is about to load, generate or unload."""
        if instance.devices and not self.watches(instance):
            self._watching = None
        if (grown := self._grown.pop(instance, None)) is not None and not instance.leaving:
            self._begin(instance, grown)

    def watches(self, instance: Instance) -> bool:
        return self._watching is not None and self._watching[0] is instance

    async def end(self, instance: Instance) -> int | None:
        """The growth so far, unless the stretch was spoiled."""
        if self.watches(instance):
            await self._refresh(instance)
        if not self._watching or not self.watches(instance):
            return None
        before, self._watching = self._watching[1], None
        return None if (held := self._held(instance)) is None else held - before

    def _begin(self, instance: Instance, grown: int) -> None:
        others = (i for i in self._scheduler.instances if i is not instance and i.devices)
        alone = not any(other.busy or other.state in ("stopping", "dozing") for other in others)
        if alone and (held := self._held(instance)) is not None:
            self._watching = instance, held - grown

    async def _refresh(self, instance: Instance) -> None:
        if instance.kind != CPU:
            await self._probe()

    def _held(self, instance: Instance) -> int | None:
        if instance.kind == CPU:
            return resident_memory()
        total = 0
        for name in instance.devices:
            device = known.device if (known := self._inventory.known.get(name)) else None
            if device is None or device.shared or device.used is None:
                return None
            total += device.used
        return total


def resident_memory() -> int:
    """Of the gateway, and of the processes that it supervises."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
