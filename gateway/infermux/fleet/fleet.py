"""The instances: opening them where the scheduler says, and measuring what they take."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

import structlog

from infermux.catalog.entry import CatalogEntry
from infermux.config.schema import DeviceConfig
from infermux.core.devices import CPU
from infermux.core.engine import (
    Engine,
    Model,
    Placement,
    SnapshotBudget,
    Variant,
    VariantId,
    hosting_of,
)
from infermux.core.errors import InvalidModel, NoDevice, OutOfMemory
from infermux.core.shares import KeyShares
from infermux.fleet import crashes
from infermux.fleet.cores import Cores
from infermux.fleet.inventory import DISABLED, Inventory
from infermux.fleet.measurements import measurements, variant_key
from infermux.fleet.meter import MemoryMeter
from infermux.fleet.shortfalls import Shortfalls
from infermux.fleet.snapshot_memory import SnapshotMemory
from infermux.fleet.specs import policy_of, spec_of
from infermux.isolation.engine import Isolated
from infermux.observability.journal import Journal
from infermux.observability.metrics import Metrics
from infermux.registry import Plugins
from infermux.scheduling import messages
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.scheduler_loop import Outdated, SchedulerLoop
from infermux.scheduling.state import ANY_ENGINE, DeviceBudget, Instance, LoadSpec, ScheduledVariant
from infermux.system import descriptors

# A server that is down must not hold up a listing.
INSPECT_SECONDS = 3
_STRIKES = 3
_WATCHER_STEPS = 10
log = structlog.get_logger()


class Fleet:
    def __init__(self, plugins: Plugins, metrics: Metrics) -> None:
        self._origins = plugins.origins
        self.operations = plugins.operations
        self.inventory = inventory = Inventory(plugins)
        self.scheduler = Scheduler()
        self.scheduler_loop = SchedulerLoop(
            self.scheduler, lambda one: self._open(one, self.entry_of(one.variant))
        )
        self.cores = Cores(self.scheduler_loop.models)
        self.journal = Journal()
        self.settings: Mapping[str, DeviceConfig] = {}
        self.snapshots = SnapshotBudget()
        self.snapshot_memory = SnapshotMemory(self.scheduler.ledger, self.scheduler_loop.models)
        # The kind of device that was measured to be fastest, by model and variant.
        self.best_kinds: Mapping[tuple[str, str], str] = {}
        # Requests that are waiting for a download, and are not yet in the scheduler's queue.
        self.fetching = KeyShares()
        self.metrics = metrics
        # Weak, so that a variant that has left the config is freed after its last request.
        self._entries: WeakValueDictionary[VariantId, CatalogEntry] = WeakValueDictionary()
        self._scheduled: WeakKeyDictionary[CatalogEntry, ScheduledVariant] = WeakKeyDictionary()
        self._measurements, self._shortfalls = measurements(), Shortfalls()
        self._meter = MemoryMeter(self.scheduler, inventory, self.probe)
        # What other programs held on each device at the last probe.
        self._others: dict[str, int] = {}
        # How many requests in a row have failed on an instance.
        self._strikes: Counter[Instance] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    def entry_of(self, scheduled: ScheduledVariant) -> CatalogEntry:
        return self._entries[scheduled.id]

    def scheduled(self, entry: CatalogEntry) -> ScheduledVariant | None:
        """The scheduler's view of a variant, once it has been told of it."""
        return self._scheduled.get(entry)

    def instances_of(self, entry: CatalogEntry) -> list[Instance]:
        return scheduled.instances if (scheduled := self._scheduled.get(entry)) else []

    def register(self, entry: CatalogEntry, variant: Variant) -> ScheduledVariant:
        """Tell the scheduler of a variant that has been resolved, unless it knows of it."""
        if (scheduled := self._scheduled.get(entry)) is None:
            scheduled = self.unregistered(entry, variant)
            key = variant_key(variant, entry.resolver.engine_of(variant), scheduled.spec)
            if scheduled.spec.memory.measurable:
                scheduled.learned = dict(self._measurements.entries.get(key, {}))
            scheduled.caps = self._shortfalls.caps(key, self.inventory.devices())
            self._scheduled[entry], self._entries[entry.id] = scheduled, entry
        return scheduled

    def unregistered(self, entry: CatalogEntry, variant: Variant) -> ScheduledVariant:
        """The scheduler's view of a variant, for a dry run."""
        spec, policy = self._spec(entry, variant), policy_of(entry.config)
        return ScheduledVariant(entry.id, _label(entry), spec, policy, retired=entry.retired)

    async def resolve_local(self, entries: Iterable[CatalogEntry], seconds: float = 0) -> None:
        """Register the variants that need no download. One that is broken stays unresolved."""

        async def resolve(entry: CatalogEntry) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds or INSPECT_SECONDS):
                    if variant := await entry.resolve_local():
                        self.register(entry, variant)

        await asyncio.gather(*map(resolve, entries))

    def reconfigure(self, entry: CatalogEntry) -> None:
        """Tell the scheduler what a reload has made of a variant."""
        if (scheduled := self._scheduled.get(entry)) is None:
            return
        if entry.retired:
            self.scheduler_loop.send(messages.Retired(scheduled))
        else:
            scheduled.name = _label(entry)
            self.scheduler_loop.send(
                messages.Configured(scheduled, scheduled.spec, policy_of(entry.config))
            )

    def clear_backoff(self, entry: CatalogEntry) -> None:
        entry.cooling = None
        if scheduled := self._scheduled.get(entry):
            self.scheduler_loop.send(messages.BackoffCleared(scheduled))

    def _spec(self, entry: CatalogEntry, variant: Variant) -> LoadSpec:
        best = self.best_kinds.get((entry.model, entry.name))
        return spec_of(entry, variant, snapshots=self.snapshots != SnapshotBudget(), best_kind=best)

    def no_device(self, entry: CatalogEntry) -> NoDevice | None:
        """Why none of a variant's possible engines has a device. This needs no weights."""
        resolver = entry.resolver
        found = [
            self.scheduler.ledger.tiers(
                ANY_ENGINE if resolver.own_program else engine.name,
                entry.config.devices or engine.device_kinds,
            )
            for engine in resolver.engines.values()
            if not resolver.unavailable(engine)
        ]
        errors = [tiers for tiers in found if isinstance(tiers, NoDevice)]
        return errors[0] if errors and len(errors) == len(found) else None

    async def probe(self) -> None:
        """Probe the devices again, and tell the scheduler."""
        # An instance may exit while a probe runs, and its memory must not count as someone else's.
        before = {name: pool.reserved for name, pool in self.scheduler.ledger.pools.items()}
        await self.inventory.refresh(self.settings)
        if cpu := self.inventory.known.get(CPU):
            self.cores.count = max(cpu.device.cores, 1)
        devices = []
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
            devices.append(
                DeviceBudget(name, device.kind, known.budget, capacity, device.shared, refusals)
            )
        self.scheduler_loop.send(messages.Probed(devices))
        await self.snapshot_memory.share()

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
        return sum(ledger.pools[name].reserved for name, s in ledger.devices.items() if s.shared)

    @contextlib.asynccontextmanager
    async def _open(self, instance: Instance, entry: CatalogEntry) -> AsyncIterator[Model]:
        scheduled = instance.variant
        # The files may have changed since they were last checked.
        variant = await entry.resolve()
        if (spec := self._spec(entry, variant)) != scheduled.spec:
            self.scheduler_loop.send(messages.Configured(scheduled, spec, scheduled.policy))
            raise Outdated
        if not self.inventory.known.keys() >= set(instance.devices):
            raise NoDevice("Its device has just vanished.", "Retry.")
        placement = Placement(
            devices=tuple(self.inventory.known[name].device for name in instance.devices),
            memory=tuple(instance.claims[name] for name in instance.devices),
            context=instance.context,
            slots=spec.slots,
            threads=entry.config.threads or self.cores.count,
            snapshots=self.snapshot_memory.within(self.snapshots),
            split=instance.split,
        )
        await self.snapshot_memory.share()
        await self._meter.loading(instance)
        route = entry.model, entry.name, variant.engine
        began, where = time.monotonic(), ",".join(instance.devices)
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.callback(self._strikes.pop, instance, None)
                with (
                    entry.resolver.progress.stage("load"),
                    self._guarded(scheduled, variant, entry.resolver.engine_of(variant)) as engine,
                ):
                    model = await stack.enter_async_context(engine.open(variant, placement))
                seconds = round(time.monotonic() - began, 3)
                self.metrics.load_time.labels(*route).observe(seconds)
                log.info("loaded", variant=scheduled.name, device=where, seconds=seconds)
                self.journal.note(
                    f"{scheduled.name} loaded on {where or 'its server'} in {seconds} s."
                )
                if entry.deaths:
                    entry.deaths -= 1
                    self.metrics.restarts.labels(*route).inc()
                if (lines := getattr(model, "process_log", None)) is not None:
                    stack.callback(setattr, self.journal.follow(route, lines), "running", False)
                await self._meter.loaded(instance)
                if scheduled.retries:
                    await asyncio.to_thread(self._keep_shortfalls, entry, variant, placement)
                yield model
                self._meter.working(instance)
        except Exception as error:
            self.journal.note(f"{scheduled.name} failed: {error}")
            if isinstance(error, OutOfMemory):
                # Another program has probably taken memory since the last probe.
                await self.probe()
            raise
        entry.lost = instance.leaving in ("died", "device_lost")
        entry.deaths += instance.leaving == "died"
        self.journal.note(
            f"{scheduled.name} was unloaded: {instance.death_reason or instance.leaving}"
        )
        self.metrics.unloads.labels(*route, instance.leaving or "died").inc()
        log.info("unloaded", variant=scheduled.name, device=where, reason=instance.leaving)

    def _keep_shortfalls(self, entry: CatalogEntry, variant: Variant, placement: Placement) -> None:
        scheduled = self._scheduled[entry]
        key = variant_key(variant, entry.resolver.engine_of(variant), scheduled.spec)
        for device in placement.devices:
            if device.id in scheduled.caps:
                self._shortfalls.note(key, device, scheduled.caps[device.id])

    @contextlib.contextmanager
    def _guarded(
        self, scheduled: ScheduledVariant, variant: Variant, engine: Engine
    ) -> Iterator[Engine]:
        """The engine to load with: in a child, if its last load took the gateway down."""
        key = variant_key(variant, engine, scheduled.spec)
        if hosting_of(engine) != "thread":
            yield engine
        elif not crashes.crashed_before(key):
            with crashes.marked(key):
                yield engine
        elif origin := self._origins.get(engine.name):
            log.warning(
                "the gateway ended during its last load, so it is isolated", variant=scheduled.name
            )
            yield Isolated(engine, origin)
            crashes.forget(key)
        else:
            cause = "The gateway ended while it was last loading this model."
            raise InvalidModel(cause, f"Delete {crashes.marker(key)} to try again.")

    def model_of(self, entry: CatalogEntry) -> Model | None:
        """One that is loaded, and is staying."""
        ready = (i for i in self.instances_of(entry) if i.state == "ready" and not i.leaving)
        return next((self.scheduler_loop.models[instance] for instance in ready), None)

    def loaded(self) -> Iterator[tuple[str, str, int]]:
        """Each variant's model, name, and number of instances that are ready."""
        for entry, scheduled in self._scheduled.items():
            if scheduled.instances or not entry.retired:
                ready = sum(instance.state == "ready" for instance in scheduled.instances)
                yield entry.model, entry.name, ready

    async def failed(self, instance: Instance) -> None:
        """Replace an instance that fails every request, however healthy it looks."""
        if descriptors.scarce():
            return
        self._strikes[instance] += 1
        # If it has died, its watcher is about to say so.
        for _ in range(_WATCHER_STEPS):
            await asyncio.sleep(0)
        if self._strikes[instance] >= _STRIKES and instance.devices and not instance.leaving:
            log.error("model keeps failing, and is replaced", variant=instance.variant.name)
            self.scheduler_loop.send(messages.Died(instance, "it failed every request"))

    def using(self, instance: Instance) -> None:
        self._meter.working(instance)
        self.cores.share()

    def answered(self, instance: Instance) -> None:
        self._strikes.pop(instance, None)
        if self._meter.watches(instance):
            task = asyncio.create_task(self._record_size(instance, self.entry_of(instance.variant)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _record_size(self, instance: Instance, entry: CatalogEntry) -> None:
        scheduled, memory = instance.variant, instance.variant.spec.memory
        size, variant = await self._meter.end(instance), entry.variant
        # So little growth means that the model is somewhere unseen, such as in a container.
        if size is None or size < memory.fixed / 10 or not variant:
            return
        context = memory.per_token * (instance.context or 0)
        if instance.kind == CPU:
            size += memory.cpu_growth + context * memory.lazy_context - memory.cpu_reclaimable
        # A mixture of experts has touched only some of its mapped weights by now.
        files = variant.weights.files if variant.weights else ()
        with contextlib.suppress(OSError):
            size = max(size, min(sum(f.stat().st_size for f in files), memory.fixed) + context)
        self.scheduler_loop.send(messages.Measured(instance, size))
        key = variant_key(variant, entry.resolver.engine_of(variant), scheduled.spec)
        await asyncio.to_thread(self._measurements.put, key, dict(scheduled.learned))


def _label(entry: CatalogEntry) -> str:
    return f"{entry.model}/{entry.name}"
