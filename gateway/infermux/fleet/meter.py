"""Measuring what an instance really takes, from how much its devices' memory grows."""

import contextlib
from collections.abc import Awaitable, Callable

import psutil

from infermux.core.devices import CPU
from infermux.fleet.inventory import Inventory
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import Instance


class MemoryMeter:
    """Adds up memory growth during the load, and during the first reply, which touches the pages.

    Another instance's activity would be counted too, so any such activity voids the measurement.
    """

    def __init__(
        self, scheduler: Scheduler, inventory: Inventory, probe: Callable[[], Awaitable[None]]
    ) -> None:
        self._scheduler = scheduler
        self._inventory = inventory
        self._probe = probe
        self._measuring: Instance | None = None
        # The memory that would be in use without the instance that is being measured.
        self._baseline_bytes = 0
        # The growth during each instance's load, kept until its first request.
        self._load_bytes: dict[Instance, int] = {}

    async def before_load(self, instance: Instance) -> None:
        self.note_activity(instance)
        if instance.devices and instance.variant.spec.memory.measurable and not instance.split:
            await self._probe_cards(instance)
            self._start(instance, 0)

    async def after_load(self, instance: Instance) -> None:
        if (grown := await self.finish(instance)) is not None:
            self._load_bytes[instance] = grown

    def note_activity(self, instance: Instance) -> None:
        """Note that an instance is about to load, generate or unload."""
        if instance.devices and not self.is_measuring(instance):
            self._measuring = None
        if (grown := self._load_bytes.pop(instance, None)) is not None and not instance.leaving:
            self._start(instance, grown)

    def is_measuring(self, instance: Instance) -> bool:
        return self._measuring is instance

    async def finish(self, instance: Instance) -> int | None:
        """Return the instance's growth in bytes, or None if the measurement was interrupted."""
        if self.is_measuring(instance):
            await self._probe_cards(instance)
        # Another instance may have become active during the probe.
        if not self.is_measuring(instance):
            return None
        self._measuring = None
        return None if (used := self._used_bytes(instance)) is None else used - self._baseline_bytes

    def _start(self, instance: Instance, grown: int) -> None:
        others = (i for i in self._scheduler.instances if i is not instance and i.devices)
        alone = not any(other.busy or other.state in ("stopping", "dozing") for other in others)
        if alone and (used := self._used_bytes(instance)) is not None:
            self._measuring, self._baseline_bytes = instance, used - grown

    async def _probe_cards(self, instance: Instance) -> None:
        if instance.kind != CPU:
            await self._probe()

    def _used_bytes(self, instance: Instance) -> int | None:
        if instance.kind == CPU:
            return resident_memory()
        total = 0
        for name in instance.devices:
            known = self._inventory.known.get(name)
            if known is None or known.device.shared or known.device.used is None:
                return None
            total += known.device.used
        return total


def resident_memory() -> int:
    """Return the resident bytes of the gateway and all its descendants."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
