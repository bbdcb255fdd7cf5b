"""The gateway, without HTTP: its parts, and where a request enters and leaves."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

import structlog
from msgspec import structs

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.schema import Config
from infermux.core.events import Event
from infermux.core.operations import Task
from infermux.core.record import Record
from infermux.core.request import Request
from infermux.fleet.fleet import Fleet
from infermux.fleet.reloads import Reloads
from infermux.media.arrays import seconds
from infermux.media.loader import Loader
from infermux.observability.activity import Activity, RequestReport
from infermux.observability.metrics import Metrics
from infermux.observability.misses import Misses, fingerprint
from infermux.registry import Plugins
from infermux.service.upkeep import Upkeep
from infermux.serving import dispatch, media
from infermux.serving.choices import all_choices
from infermux.serving.counting import Counter
from infermux.serving.loops import Hops

log = structlog.get_logger()


class Gateway:
    def __init__(self, config: Config, plugins: Plugins) -> None:
        self.plugins = plugins
        self.metrics = Metrics()
        self.fleet = fleet = Fleet(plugins, self.metrics)
        self.metrics.watch(
            memory=fleet.memory, loaded=fleet.loaded, devices=fleet.inventory.devices
        )
        self.catalog = Catalog(
            config, plugins, fleet.inventory.devices, fleet.inventory.has_card_for
        )
        self.media = loader = Loader(config.media, config.limits, on_fetch=self.metrics.fetched)
        self.reloads = Reloads(
            self.catalog, fleet, lambda new: loader.configure(new.media, new.limits)
        )
        self.upkeep = Upkeep(self.catalog, fleet, self.reloads)
        self.activity = Activity()
        self.misses = Misses()
        self.started = int(time.time())
        self._counter = Counter()
        self._hops = Hops()

    @property
    def config(self) -> Config:
        return self.catalog.config

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.media.aclose)
            stack.push_async_callback(self.fleet.runner.close)
            await stack.enter_async_context(self.upkeep.running())
            yield

    async def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        """Load the requests' media, and give the stream of their replies."""
        route, entries = self._route(requests[0].model, record)
        requests = [await media.with_media(self.media, request) for request in requests]
        if defaults := route.defaults:
            requests = [structs.replace(r, sampling=r.sampling.over(defaults)) for r in requests]
        record.fingerprint, record.choices = fingerprint(requests[0]), len(requests) * n
        return all_choices(
            requests,
            n,
            lambda one: dispatch.generate(self.fleet, self._counter, entries, one, record),
        )

    async def perform(self, task: Task, record: Record) -> object:
        operation = self.plugins.operation_of(task)
        _, entries = self._route(task.model, record)
        task, items = await media.task_with_media(self.media, task)
        record.audio_seconds = sum(seconds(item) for item in items if item.modality == "audio")
        return await dispatch.perform(self.fleet, entries, operation, task, record)

    async def count_tokens(self, request: Request, record: Record) -> int:
        _, entries = self._route(request.model, record)
        await self.fleet.resolve_local(entries)
        return await self._counter.count(entries, request)

    def _route(self, asked: str, record: Record) -> tuple[Route, list[CatalogEntry]]:
        route = self.catalog.route(asked, record.caller)
        record.model, record.priority = route.model, route.priority
        record.relay["via"] = self._hops.via(record.relay.get("via", ""), record.model)
        self.activity.live[record.id] = record
        return route, self.catalog.models[route.model]

    def ended(self, record: Record) -> None:
        """Count a request, and write its log line."""
        self.misses.note(record)
        report = RequestReport.of(record, now := time.monotonic())
        self.metrics.ended(record, now)
        self.activity.ended(record, report, now)
        facts = structs.asdict(report) | {"time": None, "left_out": record.left_out}
        log.info("request", **{name: value for name, value in facts.items() if value})
