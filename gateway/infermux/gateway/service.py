"""The gateway, without HTTP: its config, its models, and the work that it does unasked."""

import asyncio
import contextlib
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Sequence,
)
from typing import Any

import structlog
from msgspec import structs

from infermux.catalog import Entry, build_catalog
from infermux.config.load import load_config
from infermux.config.schema import Config
from infermux.config.watch import changes
from infermux.core.devices import CPU
from infermux.core.errors import (
    ConfigError,
    Forbidden,
    InfermuxError,
    InvalidRequest,
    ModelNotFound,
    did_you_mean,
    quote,
)
from infermux.core.events import Event
from infermux.core.operations import Answer, Task, Transcribe
from infermux.core.request import Request
from infermux.gateway import media
from infermux.gateway.choices import all_choices
from infermux.gateway.dispatch import generate, perform
from infermux.gateway.fleet import Fleet
from infermux.gateway.remotes import Remotes
from infermux.gateway.search import Search
from infermux.gateway.tuning import tuned
from infermux.gateway.variants import Served, policy_of
from infermux.media.arrays import seconds
from infermux.media.loader import Loader
from infermux.observability.activity import Activity, RequestReport
from infermux.observability.metrics import Metrics
from infermux.observability.misses import Misses, fingerprint
from infermux.observability.record import Caller, Record
from infermux.registry import Plugins
from infermux.routing.demands import Demands
from infermux.routing.loops import Hops
from infermux.routing.names import Names
from infermux.scheduling import messages
from infermux.scheduling.state import Instance

# A server that is down must not hold up a listing.
LOOK_SECONDS = 3

log = structlog.get_logger()


class Gateway:
    def __init__(self, config: Config, plugins: Plugins) -> None:
        self.plugins = plugins
        self.metrics = Metrics()
        self.fleet = Fleet(plugins, self.metrics)
        self.metrics.watch(
            memory=self.fleet.memory, loaded=self.fleet.loaded, devices=self.fleet.inventory.devices
        )
        self.activity = Activity()
        self.remotes = Remotes(plugins)
        self._hops = Hops()
        self.misses = Misses()
        self.media = Loader(config.media, config.limits, on_fetch=self.metrics.fetched)
        self.models: dict[str, list[Served]] = {}
        self._configure(config)
        # Why the last edit of the config was not taken.
        self.config_error: str | None = None
        # Set once every preload at start-up has finished or failed.
        self.settled = asyncio.Event()
        self.preload_errors: dict[str, InfermuxError] = {}
        self.started = int(time.time())
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.fleet.probe()
        self._warn_of_unused_devices()
        self.spawn(self._start_up())
        self.spawn(self._watch_config())
        for chore in (self._check_devices, self._check_servers):
            self.spawn(self._regularly(chore))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.fleet.runner.close()
            await self.media.aclose()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        """Load the requests' media, and give the stream of their replies."""
        variants = self._route(requests[0].model, record)
        requests = [await media.with_media(self.media, request) for request in requests]
        record.fingerprint, record.choices = fingerprint(requests[0]), len(requests) * n
        return all_choices(requests, n, lambda one: generate(self.fleet, variants, one, record))

    async def perform(self, task: Task, record: Record) -> Answer:
        variants = self._route(task.model, record)
        if isinstance(task, Transcribe):
            (audio,) = await media.load(self.media, [task.audio])
            task, record.audio_seconds = structs.replace(task, audio=audio), seconds(audio)
        return await perform(self.fleet, variants, task, record)

    def find(self, asked: str, caller: Caller) -> str:
        """The model of this name, if the caller may use it."""
        if caller.models == ("*",):
            return self.names.find(asked)
        # The answer doesn't show whether there is such a model.
        with contextlib.suppress(ModelNotFound, InvalidRequest):
            if caller.may_use(name := self.names.find(asked)):
                return name
        raise Forbidden(
            f"This key may not use {quote(asked)}.",
            did_you_mean(asked, filter(caller.may_use, self.models)) or "Add it to its `models`.",
            param="model",
        )

    async def count_tokens(self, request: Request, record: Record) -> int:
        variants = self._route(request.model, record)
        await self.look(variants)
        return await self.fleet.counter.count([served.entry for served in variants], request)

    def _route(self, asked: str, record: Record) -> list[Served]:
        record.model = self.find(asked, record.caller)
        record.relay["via"] = self._hops.via(record.relay.get("via", ""), record.model)
        self.activity.live[record.id] = record
        return self.models[record.model]

    def ended(self, record: Record) -> None:
        """Count a request, and write its log line."""
        self.misses.note(record)
        report = RequestReport.of(record, now := time.monotonic())
        self.metrics.ended(record, now)
        self.activity.ended(record, report, now)
        facts = structs.asdict(report) | {"time": None, "left_out": record.left_out}
        log.info("request", **{name: value for name, value in facts.items() if value})

    def select(self, model: str, variant: str | None = None) -> list[Served]:
        """A model's variants, or the one that is named."""
        variants = self.models[self.names.find(model)]
        if chosen := [served for served in variants if variant in (None, served.entry.name)]:
            return chosen
        raise ModelNotFound(
            f"The model has no variant named {quote(variant or '')}.",
            did_you_mean(variant or "", (served.entry.name for served in variants)),
        )

    async def look(self, variants: Iterable[Served]) -> None:
        """Resolve the variants that need no download. One that is broken stays unresolved."""

        async def look(served: Served) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    if resolved := await served.entry.look():
                        self.fleet.unit(served, resolved)

        await asyncio.gather(*map(look, variants))

    async def load(self, variants: Sequence[Served], *, evict: bool = True) -> Instance | None:
        """Load the variant that a text request would get. Without `evict`, only into free room."""
        for served in variants:
            self._forgive(served)
        search = Search(self.fleet, variants, Demands(), None)
        if not evict and (ticket := await search.ticket()):
            plan = self.fleet.scheduler.explain(ticket, time.monotonic()).plan
            if plan and any(not (v.leaving or v.unit.retired) for v in plan.victims):
                return None
        ticket, instance = await search.lease()
        self.fleet.runner.release(ticket)
        return instance

    def _forgive(self, served: Served) -> None:
        served.cooling = None
        if served.unit:
            self.fleet.runner.send(messages.Forgiven(served.unit))

    async def reload(self) -> None:
        """Read the config file again. If it is wrong, the running config stays."""
        try:
            if self.config.path is None:
                raise ConfigError("The gateway was started without a config file.")
            # The socket is already bound, and a config must stay safe for its address.
            bound = {"host": self.config.server.host, "port": self.config.server.port}
            flags = self.config.flags | {"server": self.config.flags.get("server", {}) | bound}
            config = await asyncio.to_thread(load_config, self.config.path, flags)
            if self.models and not (config.models or config.remotes):
                # It is more likely being rewritten than meant.
                raise ConfigError(f"{config.origin}: it has no models.", "Add one.")
            changed = self._configure(config)
        except ConfigError as error:
            self.config_error = str(error)
            log.error("the config was not reloaded", reason=self.config_error)
            self.fleet.journal.note(f"The config was not reloaded: {error}")
            self.metrics.reloads.labels("failed").inc()
            raise
        self.config_error = None
        await self.fleet.probe()
        log.info("the config was reloaded", changed=changed)
        self.fleet.journal.note("The config was reloaded.")
        self.metrics.reloads.labels("ok").inc()
        self.spawn(self._preload(changed))
        self.spawn(self.discover())

    async def try_reload(self) -> None:
        try:
            await self.reload()
        except ConfigError:
            pass
        except Exception:
            log.exception("the config was not reloaded")

    async def discover(self) -> None:
        if await self.remotes.refresh(self._written):
            log.info("the remotes' models changed", changed=self._configure(self._written))

    def _configure(self, written: Config) -> list[str]:
        """Take a config, keeping each variant that is unchanged. Returns the changed models."""
        config, best_kinds = tuned(self.remotes.merged(written), self.plugins)
        catalog = build_catalog(config, self.plugins, self.fleet.inventory.devices)
        old, before = dict(self.models), self.config.models if self.models else {}
        self.models = {}
        for name, entries in catalog.items():
            # Variants are matched by what they are, since an unnamed one's name is its position.
            loose = sorted(old.pop(name, ()), key=lambda s: not (s.unit and s.unit.instances))
            self.models[name] = [self._adopt(entry, loose) for entry in entries]
            old[name] = loose
        for served in (served for group in old.values() for served in group):
            served.retired = True
            if served.unit:
                self.fleet.runner.send(messages.Retired(served.unit))
        self._written: Config = written
        self.config: Config = config
        self.names = Names(config)
        self.media.configure(config.media, config.limits)
        self.fleet.settings, self.fleet.best_kinds = config.devices, best_kinds
        self.fleet.snapshots = config.snapshots.budget
        self.fleet.scheduler.queue_limit = config.limits.waiting
        self.fleet.scheduler.grace = config.server.swap_grace
        return [name for name, model in config.models.items() if model != before.get(name)]

    def _adopt(self, entry: Entry, loose: list[Served]) -> Served:
        """The one of `loose` that is the same variant as `entry`, or else a new one."""
        same = [served for served in loose if served.same_instance(entry.config)]
        if not same:
            return Served(entry)
        served = min(same, key=lambda served: served.entry.name != entry.name)
        loose.remove(served)
        served.entry.config = entry.config
        if unit := served.unit:
            unit.name = f"{entry.model}/{entry.name}"
            self.fleet.runner.send(messages.Configured(unit, unit.shape, policy_of(entry.config)))
        return served

    async def _preload(self, names: Sequence[str]) -> None:
        groups: list[list[Served]] = []
        for name in names:
            if name not in self.models:
                continue
            self.preload_errors.pop(name, None)
            groups += [[served] for served in self.models[name] if served.entry.config.preload]
            groups += [self.models[name]] if self.config.models[name].preload else []
        # Knowing the later variants lets a request choose among them without a download.
        await self.look(s for n in names if len(group := self.models.get(n, [])) > 1 for s in group)
        for group in sorted(groups, key=lambda group: not group[0].entry.config.pinned):
            name = group[0].entry.model
            if any(served.retired for served in group):
                continue
            try:
                if not await self.load(group, evict=group[0].entry.config.pinned):
                    log.warning("there is no room to preload", model=name)
            except InfermuxError as error:
                self.preload_errors[name] = error

    async def _start_up(self) -> None:
        try:
            await asyncio.gather(self.discover(), self._preload(list(self.models)))
        finally:
            self.settled.set()

    async def _restore(self, served: Served) -> None:
        """Load a pinned variant that was lost, through no wish of the user's."""
        search = Search(self.fleet, [served], Demands(), None)
        try:
            ticket, _ = await search.lease()
        except InfermuxError:
            served.lost = True
        else:
            self.fleet.runner.release(ticket)

    async def _regularly(self, chore: Callable[[], Awaitable[None]]) -> None:
        last = time.monotonic()
        while True:
            # Short sleeps, so that a reloaded interval takes effect.
            interval = max(self.config.server.probe_interval, 0.02)
            await asyncio.sleep(min(interval, 1))
            if time.monotonic() - last >= interval:
                await chore()
                last = time.monotonic()

    async def _check_devices(self) -> None:
        await self.fleet.probe()
        for served in (s for group in self.models.values() for s in group):
            if served.lost and served.entry.config.pinned:
                served.lost = False
                self.spawn(self._restore(served))

    async def _check_servers(self) -> None:
        """A server that was down is used again as soon as it answers, however long its back-off."""

        async def check(served: Served) -> None:
            with contextlib.suppress(InfermuxError):
                await served.entry.resolve()
                self._forgive(served)

        variants = (served for group in self.models.values() for served in group)
        await asyncio.gather(self.discover(), *(check(s) for s in variants if s.is_unreachable))

    async def _watch_config(self) -> None:
        if self.config.path:
            async for _ in changes(self.config.path):
                await self.try_reload()

    def _warn_of_unused_devices(self) -> None:
        inventory = self.fleet.inventory
        for name, known in inventory.known.items():
            enabled = name not in self.config.devices or self.config.devices[name].enabled
            if name != CPU and enabled and not inventory.engines_for(name):
                log.warning("no installed engine can use a device", id=name, **known.refusals)
