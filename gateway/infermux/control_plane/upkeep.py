"""Background work: preloads, reloads, and checks of devices and servers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

import structlog

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.config.watch import changes
from infermux.core.devices import CPU
from infermux.core.errors import Cancelled, ConfigError, InfermuxError
from infermux.core.interrupts import Interrupt, interruptible
from infermux.fleet.fleet import Fleet
from infermux.fleet.reloads import Reloads
from infermux.request_path.demands import Demands
from infermux.request_path.search import VariantSearch
from infermux.scheduling.state import Instance

_EXPIRY_INTERVAL_SECONDS = 3600

log = structlog.get_logger()


class Upkeep:
    def __init__(self, catalog: Catalog, fleet: Fleet, reloads: Reloads) -> None:
        self._catalog, self._fleet, self._reloads = catalog, fleet, reloads
        # Set once every preload at start-up has finished or failed.
        self.settled = asyncio.Event()
        self.preload_errors: dict[str, InfermuxError] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._restoring: set[CatalogEntry] = set()
        # The loads that no request is waiting for, each with its variants.
        self.loads: dict[Interrupt, Sequence[CatalogEntry]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._fleet.probe()
        # Otherwise the first request for a model that needs a peer would be refused.
        await self._fleet.probe_peers()
        self._warn_of_unused_devices()
        if not (self._catalog.models or self._catalog.config.remotes):
            log.warning("the config has no models", config=self._catalog.config.origin)
        self._spawn(self._start_up())
        self._spawn(self._watch_config())
        self._spawn(self._expire_stored())
        for chore in (self._check_devices, self._check_servers):
            self._spawn(self._run_periodically(chore))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def load(self, entries: Sequence[CatalogEntry], *, evict: bool = True) -> Instance | None:
        """Load the variant that a text request would get. Without `evict`, only into free room."""
        for entry in entries:
            self._fleet.clear_backoff(entry)
        async with interruptible() as interrupt:
            self.loads[interrupt] = entries
            try:
                return await self._load(entries, evict=evict)
            finally:
                del self.loads[interrupt]

    async def _load(self, entries: Sequence[CatalogEntry], *, evict: bool) -> Instance | None:
        search = VariantSearch(self._fleet, entries, Demands())
        if not evict and (ticket := await search.ticket()):
            plan = self._fleet.scheduler.explain(ticket, time.monotonic()).plan
            if plan and any(not (v.leaving or v.variant.retired) for v in plan.victims):
                return None
        ticket, instance = await search.lease()
        self._fleet.scheduler_loop.release(ticket)
        return instance

    async def unload(self, entries: Iterable[CatalogEntry]) -> None:
        await self._fleet.scheduler_loop.unload(filter(None, map(self._fleet.scheduled, entries)))

    async def reload(self) -> None:
        self.preload_soon(await self._reloads.reload())
        self._spawn(self._reloads.discover())

    def fetch_soon(self, entry: CatalogEntry) -> None:
        async def fetch() -> None:
            # The entry keeps the error, for reports.
            with contextlib.suppress(InfermuxError):
                await entry.resolve()

        self._spawn(fetch())

    def preload_soon(self, models: Sequence[str]) -> None:
        self._spawn(self._preload(models))

    def reload_soon(self) -> None:
        self._spawn(self._try_reload())

    async def _try_reload(self) -> None:
        try:
            await self.reload()
        except ConfigError:
            pass
        except Exception:
            log.exception("the config was not reloaded")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def _start_up(self) -> None:
        models = list(self._catalog.models)
        try:
            await asyncio.gather(self._reloads.discover(), self._preload(models))
        finally:
            self.settled.set()

    async def _preload(self, names: Sequence[str]) -> None:
        catalog = self._catalog
        models = {name: catalog.models[name] for name in names if name in catalog.models}
        groups: list[list[CatalogEntry]] = []
        for name, entries in models.items():
            self.preload_errors.pop(name, None)
            groups += [[entry] for entry in entries if entry.config.preload]
            groups += [entries] if catalog.config.models[name].preload else []
        # Knowing the later variants lets a request choose among them without a download.
        await self._fleet.resolve_local(e for group in models.values() if group[1:] for e in group)
        for group in sorted(groups, key=lambda group: not group[0].config.pinned):
            name = group[0].model
            if any(entry.retired for entry in group):
                continue
            try:
                if not await self.load(group, evict=group[0].config.pinned):
                    log.warning("there is no room to preload", model=name)
            except Cancelled:
                pass
            except InfermuxError as error:
                self.preload_errors[name] = error

    async def _run_periodically(self, chore: Callable[[], Awaitable[None]]) -> None:
        last = time.monotonic()
        while True:
            # Short sleeps, so that a reloaded interval takes effect.
            interval = max(self._catalog.config.server.probe_interval, 0.02)
            await asyncio.sleep(min(interval, 1))
            if time.monotonic() - last >= interval:
                try:
                    await chore()
                except Exception:
                    name = chore.__name__.strip("_")
                    log.exception("a chore failed, and will run again", chore=name)
                last = time.monotonic()

    async def _check_devices(self) -> None:
        # Read before the probe, so that no engine is chosen before its devices are known.
        installed = self._reloads.installations()
        await self._fleet.probe()
        if models := self._reloads.notice_installs(installed):
            self.preload_soon(models)
        for entry in self._catalog.entries():
            if entry.lost and entry.config.pinned and entry not in self._restoring:
                self._restoring.add(entry)
                self._spawn(self._restore(entry))

    async def _restore(self, entry: CatalogEntry) -> None:
        """Load a pinned variant again after a crash. If that fails, the next check tries again."""
        try:
            with contextlib.suppress(InfermuxError):
                await self._load([entry], evict=True)
                # Another replica may have served, so that nothing was loaded.
                entry.note_restored()
        finally:
            self._restoring.remove(entry)

    async def _check_servers(self) -> None:
        """Retry each unreachable server, so that it is used again before its back-off ends."""

        async def check(entry: CatalogEntry) -> None:
            with contextlib.suppress(InfermuxError):
                await entry.resolve()
                self._fleet.clear_backoff(entry)

        unreachable = filter(self._is_unreachable_remote, self._catalog.entries())
        await asyncio.gather(self._reloads.discover(), *map(check, unreachable))

    def _is_unreachable_remote(self, entry: CatalogEntry) -> bool:
        if any(engine.hosting != "remote" for engine in entry.resolver.engines.values()):
            return False
        scheduled = self._fleet.scheduled(entry)
        failed = entry.backoff or (scheduled and scheduled.backoff)
        return bool(failed) and not self._fleet.instances_of(entry)

    async def _expire_stored(self) -> None:
        dialects = self._fleet.inventory.plugins.dialects.values()
        while True:
            for expire in filter(None, (dialect.expire for dialect in dialects)):
                try:
                    await expire()
                except InfermuxError as error:
                    log.warning("old stored data was not deleted", reason=str(error))
            await asyncio.sleep(_EXPIRY_INTERVAL_SECONDS)

    async def _watch_config(self) -> None:
        if path := self._catalog.config.path:
            async for _ in changes(path, self._catalog.config.file_version):
                await self._try_reload()

    def _warn_of_unused_devices(self) -> None:
        inventory, settings = self._fleet.inventory, self._catalog.config.devices
        for name, known in inventory.known.items():
            enabled = name not in settings or settings[name].enabled
            if name != CPU and enabled and not inventory.engines_for(name):
                log.warning("no installed engine can use a device", id=name, **known.refusals)
