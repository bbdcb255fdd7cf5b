"""The gateway, without HTTP: its parts, and where a request enters and leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

import structlog
from msgspec import structs

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.schema import Config
from infermux.core.engine import ServerAddress, hosting_of
from infermux.core.errors import InvalidRequest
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
from infermux.prompting.schemas import enforceable
from infermux.registry import Plugins
from infermux.service.upkeep import Upkeep
from infermux.serving import dispatch, media
from infermux.serving.choices import all_choices
from infermux.serving.counting import Counter
from infermux.serving.loops import Hops
from infermux.serving.tokenizing import BY_TASK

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
        requests = [
            route.applied(await media.with_media(self.media, one, self.config.limits, record))
            for one in requests
        ]
        if wanted := requests[0].response_format:
            wanted = await asyncio.to_thread(enforceable, wanted, record)
            requests = [structs.replace(one, response_format=wanted) for one in requests]
        record.fingerprint, record.choices = fingerprint(requests[0]), len(requests) * n
        return all_choices(
            requests,
            n,
            lambda one: dispatch.generate(self.fleet, self._counter, entries, one, record),
        )

    async def perform(
        self, task: Task, record: Record, *, in_pieces: bool = False
    ) -> AsyncGenerator[object, None]:
        """Load the task's media, and give the stream of its one answer, or of its pieces."""
        operation = BY_TASK.get(type(task)) or self.plugins.operation_of(task)
        route, entries = self._route(task.model, record)
        adapted = route.adapter or any(entry.config.adapter for entry in entries)
        if adapted and type(task) not in BY_TASK:
            cause = f"This model has an `adapter`, which {operation.label} cannot apply."
            raise InvalidRequest(cause, "Name one without.", param="model")
        task, items = await media.task_with_media(self.media, task)
        record.audio_seconds = sum(seconds(item) for item in items if item.modality == "audio")
        return dispatch.perform(self.fleet, entries, operation, task, record, in_pieces=in_pieces)

    async def load(self, model: str, record: Record) -> None:
        async with dispatch.leased(self.fleet, self._route(model, record)[1], record):
            pass

    async def unload(self, model: str, record: Record) -> None:
        """Anyone who may use a model may do this, as they may evict it. But a pinned one stays."""
        _, entries = self._route(model, record)
        if any(entry.config.pinned and self.fleet.instances_of(entry) for entry in entries):
            raise InvalidRequest("This model is pinned.", "Run `infermux unload` on it.")
        await self.fleet.runner.unload(filter(None, map(self.fleet.scheduled, entries)))

    @contextlib.asynccontextmanager
    async def server_of(self, model: str, record: Record) -> AsyncIterator[ServerAddress]:
        """Load a model's server, which stays meanwhile."""
        _, entries = self._route(model, record)
        if servers := [entry for entry in entries if _may_be_server(entry)]:
            async with dispatch.leased(self.fleet, servers, record) as loaded:
                if address := getattr(loaded, "address", None):
                    yield address
                    return
        raise InvalidRequest(
            "This model's engine is not a server.", "Give it one that is, such as llama-server."
        )

    async def count_tokens(self, request: Request, record: Record) -> int:
        route, entries = self._route(request.model, record)
        await self.fleet.resolve_local(entries)
        request = await media.with_files(self.media, request, self.config.limits, record)
        return await self._counter.count(entries, route.applied(request))

    def _route(self, asked: str, record: Record) -> tuple[Route, list[CatalogEntry]]:
        route = self.catalog.route(asked, record.caller)
        record.model = route.name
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


def _may_be_server(entry: CatalogEntry) -> bool:
    engines = entry.resolver.engines
    possible = [engines[entry.variant.engine]] if entry.variant else engines.values()
    return any(hosting_of(engine) in ("server", "remote") for engine in possible)
