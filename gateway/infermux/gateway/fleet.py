"""The instances: opening them where the scheduler says, and measuring what they take."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping

import psutil
import structlog

from infermux.catalog import Entry, Resolved
from infermux.config.schema import DeviceConfig
from infermux.core.devices import CPU
from infermux.core.engine import Model, Placement
from infermux.core.errors import NoDevice, OutOfMemory
from infermux.core.paths import state_dir
from infermux.gateway.measurements import Measurements, variant_key
from infermux.gateway.variants import Served, policy_of, shape_of
from infermux.inventory import Inventory
from infermux.observability.metrics import Metrics
from infermux.scheduling import messages
from infermux.scheduling.runner import Outdated, Runner
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import Instance, Seat, Unit

log = structlog.get_logger()


class Fleet:
    def __init__(self, inventory: Inventory, metrics: Metrics) -> None:
        self.inventory = inventory
        self.scheduler = Scheduler()
        self.runner = Runner(self.scheduler, self._open)
        self.settings: Mapping[str, DeviceConfig] = {}
        # Requests that are waiting for a download, and are not yet in the scheduler's queue.
        self.fetching = 0
        self._metrics = metrics
        self._owners: dict[Unit, Served] = {}
        self._measurements = Measurements(state_dir("measurements.json"))
        # The one instance that is being measured, and the memory in use before it loaded. Whatever
        # another instance does meanwhile would count as this one's, so that ends the measurement.
        self._metered: tuple[Instance, int] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def owner(self, unit: Unit) -> Served:
        return self._owners[unit]

    def unit(self, served: Served, resolved: Resolved) -> Unit:
        if served.unit is None:
            entry = served.entry
            shape = shape_of(entry.config, resolved)
            served.unit = Unit(f"{entry.model}/{entry.name}", shape, policy_of(entry.config))
            served.unit.retired = served.retired
            if shape.memory.measurable:
                served.unit.learned = self._measurements.recall(variant_key(resolved, shape))
            self._owners[served.unit] = served
        return served.unit

    def no_device(self, entry: Entry) -> NoDevice | None:
        """Why none of a variant's possible engines has a device. This needs no weights."""
        found = [
            self.scheduler.ledger.tiers(engine.name, entry.config.devices or engine.device_kinds)
            for engine in entry.engines
            if not engine.unavailable()
        ]
        errors = [tiers for tiers in found if isinstance(tiers, NoDevice)]
        return errors[0] if errors and len(errors) == len(found) else None

    async def probe(self) -> None:
        """Look at the devices again, and tell the scheduler."""
        # An instance may exit while a probe runs, and its memory must not count as someone else's.
        before = {name: pool.reserved for name, pool in self.scheduler.ledger.pools.items()}
        await self.inventory.refresh(self.settings)
        seats = []
        for name, known in self.inventory.known.items():
            device, pool = known.device, self.scheduler.ledger.pools.get(name)
            ours = max(before.get(name, 0), pool.reserved if pool else 0)
            if device.ours is not None:
                ours = device.ours + (self._on_shared_devices() if name == CPU else 0)
            others = max((device.used or 0) - ours, 0)
            capacity = max(min(known.budget, device.memory - others), 0)
            seats.append(
                Seat(name, device.kind, known.budget, capacity, device.shared, known.refusals)
            )
        self.runner.send(messages.Probed(seats))

    def memory(self) -> Iterator[tuple[str, str, int]]:
        """Each device's total, budgeted, reserved and used bytes."""
        for name, known in self.inventory.known.items():
            pool = self.scheduler.ledger.pools.get(name)
            yield name, "total", known.device.memory
            yield name, "budget", known.budget
            yield name, "reserved", pool.reserved if pool else 0
            if known.device.used is not None:
                yield name, "used", known.device.used

    def _on_shared_devices(self) -> int:
        """System memory that drivers hold for us, and that no process is charged with."""
        ledger = self.scheduler.ledger
        return sum(ledger.pools[name].reserved for name, s in ledger.seats.items() if s.shared)

    @contextlib.asynccontextmanager
    async def _open(self, instance: Instance) -> AsyncIterator[Model]:
        unit = instance.unit
        entry = self._owners[unit].entry
        # The files may have changed since they were last checked.
        resolved = await entry.resolve()
        if (shape := shape_of(entry.config, resolved)) != unit.shape:
            self.runner.send(messages.Configured(unit, shape, unit.policy))
            raise Outdated
        if not self.inventory.known.keys() >= set(instance.devices):
            raise NoDevice("Its device has just vanished.", "Retry.")
        placement = Placement(
            devices=tuple(self.inventory.known[name].device for name in instance.devices),
            memory=tuple(instance.claims[name] for name in instance.devices),
            context=instance.context,
            slots=shape.slots,
            threads=max(cpu.device.cores, 1) if (cpu := self.inventory.known.get(CPU)) else 1,
        )
        await self._begin_measuring(instance)
        route = entry.model, entry.name, resolved.engine.name
        began, where = time.monotonic(), ",".join(instance.devices)
        try:
            async with resolved.engine.open(resolved.variant, placement) as model:
                seconds = round(time.monotonic() - began, 3)
                self._metrics.load_time.labels(*route).observe(seconds)
                log.info("loaded", variant=unit.name, device=where, seconds=seconds)
                with self._metrics.loaded.labels(*route[:2]).track_inprogress():
                    yield model
                self._metered = None
        except OutOfMemory:
            # Another program has probably taken memory since the last look.
            await self.probe()
            raise
        self._metrics.unloads.labels(*route, instance.leaving).inc()
        log.info("unloaded", variant=unit.name, device=where, reason=instance.leaving)

    async def _begin_measuring(self, instance: Instance) -> None:
        if not instance.devices:
            return
        self._metered = None
        if (
            instance.unit.shape.memory.measurable
            and (held := await self._held(instance)) is not None
        ):
            others = (i for i in self.scheduler.instances if i is not instance and i.devices)
            if not any(other.busy or other.state == "stopping" for other in others):
                self._metered = instance, held

    def used(self, instance: Instance, *, finished: bool) -> None:
        """Note work on an instance. Its first reply touches its pages, and ends a measurement."""
        if self._metered and instance.devices:
            (metered, before), self._metered = self._metered, None
            if metered is instance and not finished:
                self._metered = metered, before
            elif metered is instance:
                task = asyncio.create_task(self._finish_measuring(instance, before))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _finish_measuring(self, instance: Instance, before: int) -> None:
        unit, memory = instance.unit, instance.unit.shape.memory
        company = set(self.scheduler.instances)
        after = await self._held(instance)
        resolved = self._owners[unit].entry.resolved
        if after is None or not resolved or company != set(self.scheduler.instances):
            return
        size, context = after - before, memory.per_token * (instance.context or 0)
        if memory.lazy_context and instance.kind == CPU:
            size += context
        # A mixture of experts has touched only some of its mapped weights by now.
        files = resolved.variant.weights.files if resolved.variant.weights else ()
        with contextlib.suppress(OSError):
            size = max(size, min(sum(f.stat().st_size for f in files), memory.fixed) + context)
        self.runner.send(messages.Measured(instance, size))
        key = variant_key(resolved, unit.shape)
        await asyncio.to_thread(self._measurements.remember, key, dict(unit.learned))

    async def _held(self, instance: Instance) -> int | None:
        """The memory in use on an instance's devices, if it can be seen."""
        if instance.kind == CPU:
            return int(psutil.Process().memory_info().rss)
        await self.probe()
        total = 0
        for name in instance.devices:
            device = known.device if (known := self.inventory.known.get(name)) else None
            if device is None or device.shared or device.used is None:
                return None
            total += device.used
        return total
