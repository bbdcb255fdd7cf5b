"""The gateway, without HTTP: its parts, and where a request enters and leaves."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TYPE_CHECKING

import structlog
from msgspec import structs

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.schema import Config
from infermux.control_plane.served_configs import note_served
from infermux.control_plane.upkeep import Upkeep
from infermux.core.engine import ServerAddress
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
from infermux.request_path import dispatch, media
from infermux.request_path.choices import all_choices
from infermux.request_path.cloud_names import local_name
from infermux.request_path.counting import Counter
from infermux.request_path.forwarding_loops import Hops
from infermux.request_path.tenants import Salts
from infermux.request_path.tokenizing import BY_TASK

if TYPE_CHECKING:
    from infermux.observability.tracing import Tracer

# Of a model's name, as it is logged.
LONGEST_NAME = 200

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
        self.media = Loader(config.media, config.limits, on_fetch=self.metrics.fetched)
        self._tracer: Tracer | None = None
        self._is_running = False
        self.reloads = Reloads(self.catalog, fleet, self._configure)
        self.upkeep = Upkeep(self.catalog, fleet, self.reloads)
        self.activity = Activity()
        self.misses = Misses()
        self.started = int(time.time())
        self._counter = Counter(fleet.model_of)
        self._salts = Salts()
        self._hops = Hops()

    @property
    def config(self) -> Config:
        return self.catalog.config

    def _configure(self, config: Config) -> None:
        self.media.configure(config.media, config.limits)
        if self._is_running:
            note_served(self.catalog.written)
        old = self._tracer
        if old and old.settings != config.tracing:
            self._tracer = None
            threading.Thread(target=old.close, daemon=True).start()
        if config.tracing.endpoint and not self._tracer:
            from infermux.observability.tracing import Tracer

            self._tracer = Tracer(config.tracing)

    async def _stop_tracing(self) -> None:
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._is_running = True
        note_served(self.catalog.written)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_tracing)
            stack.push_async_callback(self.media.aclose)
            await stack.enter_async_context(self.fleet.running())
            await stack.enter_async_context(self.upkeep.running())
            yield

    async def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        """Load the requests' media, and give the stream of their replies."""
        record.operation = "chat" if requests[0].prompt is None else "text_completion"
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
        record.operation = "embeddings" if operation.name == "embed" else operation.name
        name = await local_name(task.model, operation.name, record.caller, self.catalog, self.fleet)
        route, entries = self._route(name, record)
        adapted = route.adapter or any(entry.config.adapter for entry in entries)
        if adapted and type(task) not in BY_TASK:
            cause = f"This model has an `adapter`, which {operation.label} cannot apply."
            raise InvalidRequest(cause, "Name one without.", param="model")
        task, items = await media.task_with_media(self.media, task, record)
        record.audio_seconds = sum(seconds(item) for item in items if item.modality == "audio")
        return dispatch.perform(self.fleet, entries, operation, task, record, in_pieces=in_pieces)

    async def load(self, model: str, record: Record) -> None:
        async with dispatch.leased(self.fleet, self._route(model, record)[1], record):
            pass

    async def unload(self, model: str, record: Record) -> None:
        """For `keep_alive: 0`. A model that is pinned, or that another key is using, stays."""
        route, entries = self._route(model, record)
        caller, now = record.caller, time.monotonic()
        if any(entry.config.pinned and self.fleet.instances_of(entry) for entry in entries):
            raise InvalidRequest("This model is pinned.", "Run `infermux unload` on it.")
        instances = (instance for entry in entries for instance in self.fleet.instances_of(entry))
        is_wanted = any(one.is_wanted_by_others(caller.identity, now) for one in instances)
        variants = list(filter(None, map(self.fleet.scheduled, entries)))
        others = (one for one in self.fleet.scheduler.waiting if one.key != caller.identity)
        is_wanted |= any(variant in variants for one in others for variant, _ in one.candidates)
        if not caller.may_use(route.model) or (is_wanted and not caller.is_admin):
            record.leave_out("keep_alive")
        else:
            await self.fleet.scheduler_loop.unload(variants)

    @contextlib.asynccontextmanager
    async def server_of(self, model: str, record: Record) -> AsyncIterator[ServerAddress]:
        """Load a model's server, which stays meanwhile."""
        _, entries = self._route(model, record)
        if servers := [entry for entry in entries if _may_be_server(entry)]:
            async with dispatch.leased(self.fleet, servers, record) as loaded:
                if loaded.address:
                    yield loaded.address
                    return
        raise InvalidRequest(
            "This model's engine is not a server.", "Give it one that is, such as llama-server."
        )

    async def voices(self, model: str, record: Record) -> object:
        """The voices of a model that speaks. A server gives its own list."""
        name = await local_name(model or "tts-1", "speak", record.caller, self.catalog, self.fleet)
        _, entries = self._route(model if name == "tts-1" else name, record)
        async with dispatch.leased(self.fleet, entries, record, "speak") as loaded:
            if (listed := await loaded.voices()) is not None:
                return listed
        variant = next(entry.variant for entry in entries if entry.name == record.variant)
        return {"voices": variant.capabilities.voices if variant else ()}

    async def count_tokens(self, request: Request, record: Record) -> int:
        route, entries = self._route(request.model, record)
        await self.fleet.resolve_local(entries)
        request = await media.with_files(self.media, request, self.config.limits, record)
        return await self._counter.count(
            entries, structs.replace(route.applied(request), exact_count=True)
        )

    def _route(self, asked: str, record: Record) -> tuple[Route, list[CatalogEntry]]:
        record.asked = asked[:LONGEST_NAME].encode(errors="replace").decode()
        route = self.catalog.route(asked, record.caller)
        record.model = route.name
        if record.keep_alive is not None and not record.caller.may_use(route.model):
            # The key has only a preset, and the loaded weights are its model's.
            record.keep_alive = None
            record.leave_out("keep_alive")
        self._salts.assign(record)
        if self._tracer:
            self._tracer.begin(record)
        record.relay["via"] = self._hops.via(record.relay.get("via", ""), record.model)
        self.activity.live[record.id] = record
        return route, self.catalog.models[route.model]

    def ended(self, record: Record, *, listed: bool = True) -> None:
        """Count a request, and write its log line. If it is `listed`, the dashboard shows it."""
        self.misses.note(record)
        report = RequestReport.of(record, now := time.monotonic())
        self.metrics.ended(record, now)
        if listed:
            self.activity.ended(record, report, now)
        if self._tracer and record.api != "refused":
            self._tracer.end(record, now)
        facts = structs.asdict(report) | {"time": None, "left_out": record.left_out}
        if record.asked == record.model:
            del facts["asked"]
        log.info("request", **{name: value for name, value in facts.items() if value})


def _may_be_server(entry: CatalogEntry) -> bool:
    engines = entry.resolver.engines
    possible = [engines[entry.variant.engine]] if entry.variant else engines.values()
    return any(engine.hosting in ("server", "remote") for engine in possible)
