"""The instances: opening them where the scheduler says, and measuring what they take."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from weakref import WeakSet

import structlog

from infermux.catalog import Entry, Resolved, runs_in_process
from infermux.config.schema import DeviceConfig
from infermux.core.devices import CPU
from infermux.core.engine import Engine, Model, Placement, SnapshotBudget
from infermux.core.errors import InvalidModel, NoDevice, OutOfMemory
from infermux.gateway import counting, crashes
from infermux.gateway.cores import Cores
from infermux.gateway.measurements import measurements, variant_key
from infermux.gateway.meter import Meter
from infermux.gateway.variants import Served, policy_of, shape_of
from infermux.hosting.supervisor import Process
from infermux.inventory import DISABLED, Inventory
from infermux.isolation.engine import Isolated
from infermux.observability.journal import Journal
from infermux.observability.metrics import Metrics
from infermux.registry import Plugins
from infermux.scheduling import messages
from infermux.scheduling.runner import Outdated, Runner
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import ANY_ENGINE, Instance, Seat, Shape, Unit

_STRIKES = 3
_WATCHER_STEPS = 10
log = structlog.get_logger()


class Fleet:
    def __init__(self, plugins: Plugins, metrics: Metrics) -> None:
        self._origins = plugins.origins
        self.inventory = inventory = Inventory(plugins)
        self.scheduler = Scheduler()
        self.runner = Runner(self.scheduler, self._open)
        self.cores = Cores(self.runner.models)
        self.journal = Journal()
        self.counter = counting.Counter()
        self.settings: Mapping[str, DeviceConfig] = {}
        self.snapshots = SnapshotBudget()
        # The kind of device that was measured to be fastest, by model and variant.
        self.best_kinds: Mapping[tuple[str, str], str] = {}
        # Requests that are waiting for a download, and are not yet in the scheduler's queue.
        self.fetching = 0
        self.metrics = metrics
        # Weak, so that a variant that has left the config is freed after its last request.
        self._resolved: WeakSet[Served] = WeakSet()
        self._measurements = measurements()
        self._meter = Meter(self.scheduler, inventory, self.probe)
        # What other programs held on each device at the last look.
        self._others: dict[str, int] = {}
        # How many requests in a row have failed on an instance.
        self._strikes: Counter[Instance] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    def owner(self, unit: Unit) -> Served:
        assert isinstance(unit.owner, Served)
        return unit.owner

    def unit(self, served: Served, resolved: Resolved) -> Unit:
        if served.unit is None:
            entry = served.entry
            shape = self._shape(entry, resolved)
            served.unit = Unit(f"{entry.model}/{entry.name}", shape, policy_of(entry.config))
            served.unit.retired = served.retired
            if shape.memory.measurable:
                served.unit.learned = dict(
                    self._measurements.entries.get(variant_key(resolved, shape), {})
                )
            served.unit.owner = served
            self._resolved.add(served)
        return served.unit

    def _shape(self, entry: Entry, resolved: Resolved) -> Shape:
        best = self.best_kinds.get((entry.model, entry.name))
        return shape_of(
            entry, resolved, snapshots=self.snapshots != SnapshotBudget(), best_kind=best
        )

    def no_device(self, entry: Entry) -> NoDevice | None:
        """Why none of a variant's possible engines has a device. This needs no weights."""
        found = [
            self.scheduler.ledger.tiers(
                ANY_ENGINE if entry.own_program else engine.name,
                entry.config.devices or engine.device_kinds,
            )
            for engine in entry.engines
            if not entry.unavailable(engine)
        ]
        errors = [tiers for tiers in found if isinstance(tiers, NoDevice)]
        return errors[0] if errors and len(errors) == len(found) else None

    async def probe(self) -> None:
        """Look at the devices again, and tell the scheduler."""
        # An instance may exit while a probe runs, and its memory must not count as someone else's.
        before = {name: pool.reserved for name, pool in self.scheduler.ledger.pools.items()}
        await self.inventory.refresh(self.settings)
        if cpu := self.inventory.known.get(CPU):
            self.cores.count = max(cpu.device.cores, 1)
        seats = []
        for name, known in self.inventory.known.items():
            device, pool = known.device, self.scheduler.ledger.pools.get(name)
            ours = max(before.get(name, 0), pool.reserved if pool else 0)
            if device.ours is not None:
                ours = device.ours + (self._on_shared_devices() if name == CPU else 0)
            others = max((device.used or 0) - ours, 0)
            if pool and any(instance.state == "loading" for instance in pool.instances):
                # Its reservation is not all in use yet, and would hide what others hold.
                others = max(others, self._others.get(name, 0))
            self._others[name] = others
            capacity = max(min(known.budget, device.memory - others), 0)
            refusals = known.refusals | ({} if known.enabled else {ANY_ENGINE: DISABLED})
            seats.append(Seat(name, device.kind, known.budget, capacity, device.shared, refusals))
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
        entry = (served := self.owner(unit)).entry
        # The files may have changed since they were last checked.
        resolved = await entry.resolve()
        if (shape := self._shape(entry, resolved)) != unit.shape:
            self.runner.send(messages.Configured(unit, shape, unit.policy))
            raise Outdated
        if not self.inventory.known.keys() >= set(instance.devices):
            raise NoDevice("Its device has just vanished.", "Retry.")
        placement = Placement(
            devices=tuple(self.inventory.known[name].device for name in instance.devices),
            memory=tuple(instance.claims[name] for name in instance.devices),
            context=instance.context,
            slots=shape.slots,
            threads=entry.config.threads or self.cores.count,
            snapshots=self.snapshots,
        )
        await self._meter.loading(instance)
        route = entry.model, entry.name, resolved.engine.name
        began, where = time.monotonic(), ",".join(instance.devices)
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.callback(self._strikes.pop, instance, None)
                with self._guarded(unit, resolved) as engine:
                    model = await stack.enter_async_context(
                        engine.open(resolved.variant, placement)
                    )
                seconds = round(time.monotonic() - began, 3)
                self.metrics.load_time.labels(*route).observe(seconds)
                log.info("loaded", variant=unit.name, device=where, seconds=seconds)
                self.journal.note(f"{unit.name} loaded on {where or 'its server'} in {seconds} s.")
                if served.deaths:
                    served.deaths -= 1
                    self.metrics.restarts.labels(*route).inc()
                if isinstance(process := getattr(model, "process", None), Process):
                    stack.callback(
                        setattr, self.journal.follow(route, process.log), "running", False
                    )
                await self._meter.loaded(instance)
                yield model
                self._meter.working(instance)
        except Exception as error:
            self.journal.note(f"{unit.name} failed: {error}")
            if isinstance(error, OutOfMemory):
                # Another program has probably taken memory since the last look.
                await self.probe()
            raise
        served.lost = instance.leaving in ("died", "device_lost")
        served.deaths += instance.leaving == "died"
        self.journal.note(f"{unit.name} was unloaded: {instance.last_words or instance.leaving}")
        self.metrics.unloads.labels(*route, instance.leaving or "died").inc()
        log.info("unloaded", variant=unit.name, device=where, reason=instance.leaving)

    @contextlib.contextmanager
    def _guarded(self, unit: Unit, resolved: Resolved) -> Iterator[Engine]:
        """The engine to load with: in a child, if its last load took the gateway down."""
        engine, key = resolved.engine, variant_key(resolved, unit.shape)
        if not runs_in_process(engine):
            yield engine
        elif not crashes.crashed_before(key):
            with crashes.marked(key):
                yield engine
        elif origin := self._origins.get(engine.name):
            log.warning(
                "the gateway ended during its last load, so it is isolated", variant=unit.name
            )
            yield Isolated(engine, origin)
            crashes.forget(key)
        else:
            cause = "The gateway ended while it was last loading this model."
            raise InvalidModel(cause, f"Delete {crashes.marker(key)} to try again.")

    def loaded(self) -> Iterator[tuple[str, str, int]]:
        """Each variant's model, name, and number of instances that are ready."""
        for served in self._resolved:
            if (unit := served.unit) and (unit.instances or not served.retired):
                ready = sum(instance.state == "ready" for instance in unit.instances)
                yield served.entry.model, served.entry.name, ready

    async def failed(self, instance: Instance) -> None:
        """Replace an instance that fails every request, however healthy it looks."""
        self._strikes[instance] += 1
        # If it has died, its watcher is about to say so.
        for _ in range(_WATCHER_STEPS):
            await asyncio.sleep(0)
        if self._strikes[instance] >= _STRIKES and instance.devices and not instance.leaving:
            log.error("model keeps failing, and is replaced", variant=instance.unit.name)
            self.runner.send(messages.Died(instance, "it failed every request"))

    def using(self, instance: Instance) -> None:
        self._meter.working(instance)
        self.cores.share()

    def answered(self, instance: Instance) -> None:
        self._strikes.pop(instance, None)
        if self._meter.watches(instance):
            task = asyncio.create_task(self._record_size(instance))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _record_size(self, instance: Instance) -> None:
        unit, memory = instance.unit, instance.unit.shape.memory
        size, resolved = await self._meter.end(instance), self.owner(unit).entry.resolved
        # So little growth means that the model is somewhere unseen, such as in a container.
        if size is None or size < memory.fixed / 10 or not resolved:
            return
        context = memory.per_token * (instance.context or 0)
        if instance.kind == CPU:
            size += memory.cpu_growth + context * memory.lazy_context
        # A mixture of experts has touched only some of its mapped weights by now.
        files = resolved.variant.weights.files if resolved.variant.weights else ()
        with contextlib.suppress(OSError):
            size = max(size, min(sum(f.stat().st_size for f in files), memory.fixed) + context)
        self.runner.send(messages.Measured(instance, size))
        key = variant_key(resolved, unit.shape)
        await asyncio.to_thread(self._measurements.put, key, dict(unit.learned))
