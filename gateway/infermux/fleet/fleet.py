"""The instances: opening them where the scheduler says, and measuring what they take."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

import structlog
from msgspec import structs

from infermux.catalog.entry import CatalogEntry
from infermux.config.schema import Config, DeviceConfig
from infermux.core.devices import CPU
from infermux.core.engine import Engine
from infermux.core.errors import InvalidModel, NoDevice, OutOfMemory, QueueFull
from infermux.core.model import Model
from infermux.core.placement import Placement, SealingKey, SnapshotBudget
from infermux.core.record import Caller
from infermux.core.shares import KeyShares
from infermux.core.variant import Variant, VariantId
from infermux.fleet import crashes
from infermux.fleet.budgets import DeviceBudgets
from infermux.fleet.cores import Cores
from infermux.fleet.idle_time import share_idle_time
from infermux.fleet.inventory import Inventory
from infermux.fleet.measurements import Measurements, variant_key
from infermux.fleet.meter import MemoryMeter
from infermux.fleet.pool.borrower import Borrower, Loans
from infermux.fleet.pool.contention import Contenders
from infermux.fleet.pool.lender import Lender
from infermux.fleet.pool.peers import Peers
from infermux.fleet.shortfalls import Shortfalls
from infermux.fleet.snapshot_memory import SnapshotMemory
from infermux.fleet.specs import policy_of, spec_of
from infermux.isolation.engine import Isolated
from infermux.observability.journal import Journal
from infermux.observability.metrics import Metrics
from infermux.registry import Plugins
from infermux.registry.engine_check import checked_model
from infermux.runtime.snapshots.sealed import sealing_key
from infermux.scheduling import messages
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.scheduler_loop import Outdated, SchedulerLoop
from infermux.scheduling.state import (
    ANY_ENGINE,
    BORROWED,
    LOAN,
    DeviceBudget,
    Instance,
    LoadSpec,
    ScheduledVariant,
    Ticket,
)
from infermux.system import descriptors

# A server that is down must not hold up a listing.
INSPECT_SECONDS = 3
# An instance is replaced once this many requests in a row have failed on it.
_MAX_FAILURES_IN_A_ROW = 3
# Enough turns of the event loop for the task that watches `Model.died` to report a death.
_TURNS_TO_NOTICE_DEATH = 10

log = structlog.get_logger()


class Fleet:
    """Joins the catalog's entries to the scheduler. Only its own methods assign its fields."""

    def __init__(self, plugins: Plugins, metrics: Metrics) -> None:
        self._origins = plugins.origins
        self.operations = plugins.operations
        self.metrics = metrics
        self.journal = Journal()
        self.inventory = Inventory(plugins)
        self.scheduler = Scheduler()
        self.scheduler_loop = SchedulerLoop(self.scheduler, self._opening)
        loop, contenders = self.scheduler_loop, Contenders()
        self.lender = Lender(self.inventory, loop, self.journal, contenders)
        self.peers = Peers(self.inventory, self.lender.id)
        self._borrower = Borrower(self.peers, loop, contenders, metrics, self._send_devices)
        self._own_devices: list[DeviceBudget] = []
        self.cores = Cores(self.scheduler_loop.models)
        self.snapshot_memory = SnapshotMemory(self.scheduler.ledger, self.scheduler_loop.models)
        self._snapshot_budget = SnapshotBudget()
        self._sealing_key: SealingKey | None = None
        self._device_settings: Mapping[str, DeviceConfig] = {}
        # The kind of device that `infermux tune` found to be fastest, by model and variant.
        self._best_kinds: Mapping[tuple[str, str], str] = {}
        # Requests that are waiting for a download, and so are not yet in the scheduler's queue.
        self._fetching = KeyShares()
        # Weak, so that a variant that has left the config is freed after its last request.
        self._entries: WeakValueDictionary[VariantId, CatalogEntry] = WeakValueDictionary()
        self._scheduled: WeakKeyDictionary[CatalogEntry, ScheduledVariant] = WeakKeyDictionary()
        self._measurements = Measurements()
        self._shortfalls = Shortfalls()
        self._meter = MemoryMeter(self.scheduler, self.inventory, self.probe)
        self._budgets = DeviceBudgets(self.inventory, self.scheduler.ledger)
        self._failures_in_a_row: Counter[Instance] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Models may be loaded within this context, whose end unloads them all."""
        with sealing_key() as self._sealing_key:
            try:
                yield
            finally:
                await self.scheduler_loop.close()

    def configure(self, config: Config, best_kinds: Mapping[tuple[str, str], str]) -> None:
        self._device_settings = config.devices
        self._best_kinds = best_kinds
        self._snapshot_budget = config.snapshots.budget
        self.peers.configure(config)
        self._borrower.timeout, self.lender.cache.budget = config.pool.timeout, config.pool.cache
        self.scheduler.queue_limit = config.limits.waiting
        self.scheduler.grace = config.server.swap_grace
        self.scheduler.starvation_guard.patience = config.server.priority_patience

    def entry_of(self, scheduled: ScheduledVariant) -> CatalogEntry:
        return self._entries[scheduled.id]

    def model_instances(self) -> list[Instance]:
        """Return every instance but the loans to other gateways, which have no catalog entry."""
        return [instance for instance in self.scheduler.instances if instance.kind != LOAN]

    def scheduled(self, entry: CatalogEntry) -> ScheduledVariant | None:
        """Return the scheduler's view of a variant, or None until `register` has been called."""
        return self._scheduled.get(entry)

    def instances_of(self, entry: CatalogEntry) -> list[Instance]:
        return scheduled.instances if (scheduled := self._scheduled.get(entry)) else []

    def register(self, entry: CatalogEntry, variant: Variant) -> ScheduledVariant:
        """Return the scheduler's view of a resolved variant, which the first call creates."""
        if (scheduled := self._scheduled.get(entry)) is None:
            scheduled = self.unregistered(entry, variant)
            key = variant_key(variant, entry.resolver.engine_of(variant), scheduled.spec)
            if scheduled.spec.memory.measurable:
                scheduled.learned = self._measurements.get(key)
            scheduled.caps = self._shortfalls.caps(key, self.inventory.devices())
            self._scheduled[entry], self._entries[entry.id] = scheduled, entry
        return scheduled

    def unregistered(self, entry: CatalogEntry, variant: Variant) -> ScheduledVariant:
        """Return a view of the variant that the fleet does not keep, for a dry run."""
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

    async def fetch(self, entry: CatalogEntry, caller: Caller) -> Variant:
        """Wait for a variant's weights. The request counts against `limits.waiting` meanwhile."""
        self._fetching.add(caller, 1)
        try:
            if self._fetching.is_over(caller, self.scheduler.queue_limit):
                raise QueueFull.of(self._fetching.total - 1)
            return await entry.resolve()
        finally:
            self._fetching.add(caller, -1)

    def reconfigure(self, entry: CatalogEntry) -> None:
        """Tell the scheduler that a reload has changed or retired a variant."""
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
        entry.clear_backoff()
        if scheduled := self._scheduled.get(entry):
            self.scheduler_loop.send(messages.BackoffCleared(scheduled))

    def _spec(self, entry: CatalogEntry, variant: Variant) -> LoadSpec:
        best_kind = self._best_kinds.get((entry.model, entry.name))
        keeps_snapshots = self._snapshot_budget != SnapshotBudget()
        return spec_of(entry, variant, snapshots=keeps_snapshots, best_kind=best_kind)

    def no_device(self, entry: CatalogEntry) -> NoDevice | None:
        """Return an error if none of the variant's possible engines has a device."""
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
        self._own_devices = await self._budgets.probe(self._device_settings)
        if cpu := self.inventory.known.get(CPU):
            self.cores.count = max(cpu.device.cores, 1)
        self._send_devices()
        await self.snapshot_memory.share()

    async def probe_peers(self) -> None:
        """Ask other gateways what they can lend. If one is back, what needed it may load again."""
        if not self.peers.by_name:
            return
        has_returned = await self.peers.refresh()
        self._send_devices()
        for entry, scheduled in list(self._scheduled.items()) if has_returned else ():
            if BORROWED in scheduled.backoff:
                self.clear_backoff(entry)

    def _send_devices(self) -> None:
        devices = [*self._own_devices, *(one.budget for one in self.peers.devices.values())]
        self.scheduler_loop.send(messages.Probed(devices, self.peers.problems()))

    def _opening(self, instance: Instance) -> contextlib.AbstractAsyncContextManager[Model]:
        if instance.kind != LOAN:
            return self._open(instance, self.entry_of(instance.variant))
        self._meter.note_activity(instance)
        return self.lender.open(instance, self.cores.count)

    @contextlib.asynccontextmanager
    async def _open(self, instance: Instance, entry: CatalogEntry) -> AsyncIterator[Model]:
        """Load an instance where the scheduler placed it, and unload it when the context ends."""
        scheduled = instance.variant
        # The files may have changed since they were last checked.
        variant = await entry.resolve()
        if (spec := self._spec(entry, variant)) != scheduled.spec:
            self.scheduler_loop.send(messages.Configured(scheduled, spec, scheduled.policy))
            raise Outdated
        if not self.inventory.known.keys() | self.peers.devices.keys() >= set(instance.devices):
            raise NoDevice("Its device has just vanished.", "Retry.")
        placement = self._placement(instance, entry)
        await self.snapshot_memory.share()
        await self._meter.before_load(instance)
        labels = entry.model, entry.name, variant.engine
        began, where = time.monotonic(), ",".join(instance.devices)
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.callback(self._failures_in_a_row.pop, instance, None)
                engine, loans = entry.resolver.engine_of(variant), Loans()
                with entry.resolver.progress.stage("load"):
                    if instance.kind == BORROWED:
                        engine = self._in_own_process(engine)
                        borrowing = self._borrower.loans_for(instance, engine)
                        loans = await stack.enter_async_context(borrowing)
                        placement = structs.replace(placement, peer_addresses=loans.addresses)
                    with self._guarded(scheduled, variant, engine) as engine:
                        opened = await stack.enter_async_context(engine.open(variant, placement))
                loans.end_loading()
                model = checked_model(engine, opened)
                seconds = round(time.monotonic() - began, 3)
                self.metrics.load_time.labels(*labels).observe(seconds)
                log.info("loaded", variant=scheduled.name, device=where, seconds=seconds)
                self.journal.note(
                    f"{scheduled.name} loaded on {where or 'its server'} in {seconds} s."
                )
                if entry.note_loaded():
                    self.metrics.restarts.labels(*labels).inc()
                if model.process_log is not None:
                    stack.enter_context(self.journal.following(labels, model.process_log))
                await self._meter.after_load(instance)
                if scheduled.retries:
                    await asyncio.to_thread(self._save_shortfalls, entry, variant, placement)
                yield model
                self._meter.note_activity(instance)
        except Outdated:
            raise
        except Exception as error:
            self.journal.note(f"{scheduled.name} failed: {error}")
            if isinstance(error, OutOfMemory):
                # Another program has probably taken memory since the last probe.
                await self.probe()
            raise
        entry.note_unloaded(instance.leaving)
        self.journal.note(
            f"{scheduled.name} was unloaded: {instance.death_reason or instance.leaving}"
        )
        self.metrics.unloads.labels(*labels, instance.leaving or "died").inc()
        log.info("unloaded", variant=scheduled.name, device=where, reason=instance.leaving)

    def _placement(self, instance: Instance, entry: CatalogEntry) -> Placement:
        budget, known = self._snapshot_budget, self.inventory.known | self.peers.devices
        return Placement(
            devices=tuple(known[name].device for name in instance.devices),
            memory=tuple(instance.claims[name] for name in instance.devices),
            context=instance.context,
            slots=instance.variant.spec.slots,
            threads=entry.config.threads or self.cores.count,
            snapshots=structs.replace(
                budget,
                room=self.snapshot_memory.room if budget.memory else None,
                sealing_key=self._sealing_key if budget.disk else None,
            ),
            split=instance.split,
        )

    def _save_shortfalls(self, entry: CatalogEntry, variant: Variant, placement: Placement) -> None:
        scheduled = self._scheduled[entry]
        key = variant_key(variant, entry.resolver.engine_of(variant), scheduled.spec)
        for device in placement.devices:
            if device.id in scheduled.caps:
                self._shortfalls.note(key, device, scheduled.caps[device.id])

    def _in_own_process(self, engine: Engine) -> Engine:
        """A lost peer may abort the engine, which must not take the gateway with it."""
        return (
            Isolated(engine, self._origins[engine.name]) if engine.hosting == "thread" else engine
        )

    @contextlib.contextmanager
    def _guarded(
        self, scheduled: ScheduledVariant, variant: Variant, engine: Engine
    ) -> Iterator[Engine]:
        """Yield the engine to load with: an isolated one, if the last load crashed the gateway."""
        key = variant_key(variant, engine, scheduled.spec)
        if engine.hosting != "thread":
            yield engine
        elif not (markers := crashes.left_by_crash(key)):
            with crashes.marked(key):
                yield engine
        elif origin := self._origins.get(engine.name):
            log.warning(
                "the gateway ended during its last load, so it is isolated", variant=scheduled.name
            )
            yield Isolated(engine, origin)
            for marker in markers:
                crashes.forget(marker)
        else:
            cause = "The gateway ended while it was last loading this model."
            raise InvalidModel(cause, f"Delete {markers[0]} to try again.")

    def model_of(self, entry: CatalogEntry) -> Model | None:
        """Return a loaded model of this variant that is not about to be unloaded, if any."""
        ready = (i for i in self.instances_of(entry) if i.state == "ready" and not i.leaving)
        return next((self.scheduler_loop.models[instance] for instance in ready), None)

    def loaded(self) -> Iterator[tuple[str, str, int]]:
        """Yield the samples of a metric: a model, a variant, and its ready instances."""
        for entry, scheduled in self._scheduled.items():
            if scheduled.instances or not entry.retired:
                ready = sum(instance.state == "ready" for instance in scheduled.instances)
                yield entry.model, entry.name, ready

    async def failed(self, instance: Instance) -> None:
        """Count a failed request, and replace an instance that fails every one."""
        if descriptors.scarce():
            return
        self._failures_in_a_row[instance] += 1
        for _ in range(_TURNS_TO_NOTICE_DEATH):
            await asyncio.sleep(0)
        if (
            self._failures_in_a_row[instance] >= _MAX_FAILURES_IN_A_ROW
            and instance.devices
            and not instance.leaving
        ):
            log.error("model keeps failing, and is replaced", variant=instance.variant.name)
            self.scheduler_loop.send(messages.Died(instance, "it failed every request"))

    @contextlib.contextmanager
    def using(self, ticket: Ticket, instance: Instance) -> Iterator[Model]:
        """Yield the model of a lease that was just granted, and release the lease at the end."""
        try:
            self._meter.note_activity(instance)
            self._share_devices()
            yield self.scheduler_loop.models[instance]
        finally:
            self.scheduler_loop.release(ticket)
            self._share_devices()

    def _share_devices(self) -> None:
        self.cores.share()
        share_idle_time(self.scheduler_loop.models)

    def answered(self, instance: Instance) -> None:
        """Note a request that succeeded. After an instance's first, its footprint is measured."""
        self._failures_in_a_row.pop(instance, None)
        if self._meter.is_measuring(instance):
            task = asyncio.create_task(self._record_size(instance, self.entry_of(instance.variant)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _record_size(self, instance: Instance, entry: CatalogEntry) -> None:
        scheduled, memory = instance.variant, instance.variant.spec.memory
        size, variant = await self._meter.finish(instance), entry.variant
        # Very little growth means that the model is where we cannot see it, such as in a container.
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
