"""The gateway, without HTTP: its config, its models, and the work that it does unasked."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable, Sequence
from typing import Any

import structlog
from msgspec import structs

from infermux.catalog import build_catalog
from infermux.config.load import load_config
from infermux.config.schema import Config
from infermux.config.watch import changes
from infermux.core.devices import CPU
from infermux.core.errors import ConfigError, InfermuxError, ModelNotFound, did_you_mean, quote
from infermux.core.events import Event
from infermux.core.request import Request
from infermux.gateway.choices import all_choices
from infermux.gateway.dispatch import Search, generate
from infermux.gateway.fleet import Fleet
from infermux.gateway.variants import Served, policy_of
from infermux.inventory import Inventory
from infermux.observability.metrics import Metrics
from infermux.observability.record import Record
from infermux.registry import Plugins
from infermux.routing.demands import Demands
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
        self.fleet = Fleet(Inventory(plugins), self.metrics)
        self.metrics.watch_devices(self.fleet.memory)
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
        for chore in (self._preload(list(self.models)), self._keep_probing(), self._watch_config()):
            self.spawn(chore)
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.fleet.runner.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        record.model = self.names.find(requests[0].model)
        variants = self.models[record.model]
        return all_choices(
            requests,
            n,
            lambda request: generate(self.fleet, self.metrics, variants, request, record),
        )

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
            served.cooling = None
            if served.unit:
                self.fleet.runner.send(messages.Forgiven(served.unit))
        search = Search(self.fleet, variants, Demands(), None)
        if not evict and (ticket := await search.ticket()):
            plan = self.fleet.scheduler.explain(ticket, time.monotonic()).plan
            if plan and any(not (v.leaving or v.unit.retired) for v in plan.victims):
                return None
        ticket, instance = await search.lease()
        self.fleet.runner.release(ticket)
        return instance

    async def reload(self) -> None:
        """Read the config file again. If it is wrong, the running config stays."""
        try:
            if self.config.path is None:
                raise ConfigError("The gateway was started without a config file.")
            config = await asyncio.to_thread(load_config, self.config.path)
            # The socket is already bound, perhaps where a flag said.
            address = {"host": self.config.server.host, "port": self.config.server.port}
            changed = self._configure(
                structs.replace(config, server=structs.replace(config.server, **address))
            )
        except ConfigError as error:
            self.config_error = str(error)
            log.error("the config was not reloaded", reason=self.config_error)
            raise
        self.config_error = None
        await self.fleet.probe()
        log.info("the config was reloaded", changed=changed)
        self.spawn(self._preload(changed))

    async def try_reload(self) -> None:
        with contextlib.suppress(ConfigError):
            await self.reload()

    def _configure(self, config: Config) -> list[str]:
        """Take a config, keeping each variant that is unchanged. Returns the changed models."""
        catalog = build_catalog(config, self.plugins)
        old = {(s.entry.model, s.entry.name): s for group in self.models.values() for s in group}
        before = self.config.models if self.models else {}
        self.models = {}
        for name, entries in catalog.items():
            self.models[name] = []
            for entry in entries:
                served = old.get((name, entry.name))
                if served and served.same_instance(entry.config):
                    del old[name, entry.name]
                    served.entry.config = entry.config
                    if unit := served.unit:
                        policy = policy_of(entry.config)
                        self.fleet.runner.send(messages.Configured(unit, unit.shape, policy))
                else:
                    served = Served(entry)
                self.models[name].append(served)
        for served in old.values():
            served.retired = True
            if served.unit:
                self.fleet.runner.send(messages.Retired(served.unit))
        self.config: Config = config
        self.names = Names(config)
        self.fleet.settings = config.devices
        self.fleet.scheduler.queue_limit = config.limits.waiting
        self.fleet.scheduler.grace = config.server.swap_grace
        return [name for name, model in config.models.items() if model != before.get(name)]

    async def _preload(self, names: Sequence[str]) -> None:
        groups: list[list[Served]] = []
        for name in names:
            self.preload_errors.pop(name, None)
            groups += [[served] for served in self.models[name] if served.entry.config.preload]
            groups += [self.models[name]] if self.config.models[name].preload else []
        # Knowing the later variants lets a request choose among them without a download.
        await self.look(s for n in names if len(group := self.models[n]) > 1 for s in group)
        for group in sorted(groups, key=lambda group: not group[0].entry.config.pinned):
            name = group[0].entry.model
            try:
                if not await self.load(group, evict=group[0].entry.config.pinned):
                    log.warning("there is no room to preload", model=name)
            except InfermuxError as error:
                self.preload_errors[name] = error
        self.settled.set()

    async def _keep_probing(self) -> None:
        last = time.monotonic()
        while True:
            # Short sleeps, so that a reloaded interval takes effect.
            interval = max(self.config.server.probe_interval, 0.02)
            await asyncio.sleep(min(interval, 1))
            if time.monotonic() - last >= interval:
                await self.fleet.probe()
                last = time.monotonic()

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
