"""The gateway, without HTTP: its parts, and where a request enters and leaves."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import structlog
from msgspec import structs

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.schema import Config
from infermux.control_plane import gauges
from infermux.control_plane.served_configs import note_served
from infermux.control_plane.upkeep import Upkeep
from infermux.core.errors import Forbidden, InvalidRequest
from infermux.core.events import Event
from infermux.core.model import ServerAddress
from infermux.core.operations import Task
from infermux.core.record import Record
from infermux.core.request import Request
from infermux.fleet.fleet import Fleet
from infermux.fleet.reloads import Reloads
from infermux.fleet.remote_status import RemoteStatuses
from infermux.media.arrays import duration_seconds
from infermux.media.loader import MediaLoader
from infermux.observability.activity import Activity, RequestReport
from infermux.observability.metrics import Metrics
from infermux.observability.misses import Misses, fingerprint
from infermux.observability.usage import UsageLog
from infermux.prompting.schemas import enforceable_format
from infermux.registry import Plugins
from infermux.request_path import dispatch, media
from infermux.request_path.allowances import (
    Allowances,
    has_allowance,
    most_tokens_of_replies,
    most_tokens_of_task,
)
from infermux.request_path.choices import all_choices
from infermux.request_path.cloud_names import local_name
from infermux.request_path.counting import Counter
from infermux.request_path.forwarding_loops import Hops
from infermux.request_path.hosted_search import SearchingReply, without_search
from infermux.request_path.search import may_be_server
from infermux.request_path.tenants import Salts
from infermux.request_path.tokenizing import BY_TASK
from infermux.request_path.web_search import WebSearch

if TYPE_CHECKING:
    from infermux.observability.tracing import Tracer

log = structlog.get_logger()


class Gateway:
    def __init__(self, config: Config, plugins: Plugins) -> None:
        self.plugins = plugins
        self.metrics = Metrics()
        self.fleet = fleet = Fleet(plugins, self.metrics)
        inventory = fleet.inventory
        self.metrics.watch(
            memory=partial(gauges.memory, fleet),
            loaded=fleet.loaded,
            peers=partial(gauges.peers, fleet),
            allowances=lambda: gauges.allowances_left(self.config.server, self.usage),
            devices=inventory.devices,
        )
        self.catalog = Catalog(
            config, plugins, inventory.devices, inventory.has_card_for, fleet.journal.note
        )
        self.media = MediaLoader(config.media, config.limits, on_fetch=self.metrics.fetched)
        self._tracer: Tracer | None = None
        self._is_running = False
        self.reloads = Reloads(self.catalog, fleet, self._configure)
        self.upkeep = Upkeep(self.catalog, fleet, self.reloads)
        self.activity = Activity()
        self.misses = Misses()
        self.remote_statuses = RemoteStatuses()
        self.usage = UsageLog()
        self._allowances = Allowances(self.usage)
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

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._is_running = True
        note_served(self.catalog.written)
        try:
            async with (
                contextlib.aclosing(self.media),
                self.usage.running(),
                self.fleet.running(),
                self.upkeep.running(),
            ):
                yield
        finally:
            if self._tracer:
                await asyncio.to_thread(self._tracer.close)

    async def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        """Load the requests' media, and return the stream of their replies."""
        operation = "chat" if requests[0].prompt is None else "text_completion"
        route, entries = self._route(requests[0].model, record, operation)
        requests = [
            route.applied(await media.with_media(self.media, one, self.config.limits, record))
            for one in requests
        ]
        if (web := self.web_search()) is None:
            requests = [without_search(one, record) for one in requests]
        if wanted := requests[0].response_format:
            wanted = await asyncio.to_thread(enforceable_format, wanted, record)
            requests = [structs.replace(one, response_format=wanted) for one in requests]
        record.prepared(fingerprint=fingerprint(requests[0]), choices=len(requests) * n)
        hold = None
        if has_allowance(record.caller):
            bound = partial(most_tokens_of_replies, requests, n)
            hold = await self._allowances.admit(record, bound, max(map(self._window, entries)))
        generate = partial(dispatch.generate, self.fleet, self._counter, entries, record, hold)
        if web and (tool := requests[0].web_search):
            tool.domains.check()
            return all_choices(
                requests,
                n,
                lambda request: SearchingReply(generate, web, tool, record).events(request),
            )
        return all_choices(requests, n, generate)

    def _window(self, entry: CatalogEntry) -> float:
        scheduled = self.fleet.scheduled(entry)
        return (scheduled.spec.context if scheduled else entry.config.context) or math.inf

    def web_search(self) -> WebSearch | None:
        if not (settings := self.config.search).url:
            return None
        return WebSearch(self.plugins.search_providers[settings.provider], settings, self.metrics)

    async def perform(
        self, task: Task, record: Record, *, in_pieces: bool = False
    ) -> AsyncGenerator[object, None]:
        """Load the task's media, and return a stream of its one answer, or of its pieces."""
        operation = BY_TASK.get(type(task)) or self.plugins.operation_of(task)
        traced_as = "embeddings" if operation.name == "embed" else operation.name
        name = await local_name(task.model, operation.name, record.caller, self.catalog, self.fleet)
        route, entries = self._route(name, record, traced_as)
        adapted = route.adapter or any(entry.config.adapter for entry in entries)
        if adapted and type(task) not in BY_TASK:
            cause = f"This model has an `adapter`, which {operation.label} cannot apply."
            raise InvalidRequest(cause, "Name one without.", param="model")
        task, items = await media.task_with_media(self.media, task, record)
        record.prepared(
            audio_seconds=sum(duration_seconds(one) for one in items if one.modality == "audio")
        )
        hold = None
        if has_allowance(record.caller) and type(task) not in BY_TASK:
            hold = await self._allowances.admit(record, lambda _: most_tokens_of_task(task))
        return dispatch.perform(
            self.fleet, entries, operation, task, record, hold, in_pieces=in_pieces
        )

    async def load(self, model: str, record: Record) -> None:
        async with dispatch.leased(self.fleet, self._route(model, record)[1], record):
            pass

    async def unload(self, model: str, record: Record) -> None:
        """Unload for `keep_alive: 0`, unless the model is pinned or another key is using it."""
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
            await self.upkeep.unload(entries)

    @contextlib.asynccontextmanager
    async def server_of(self, model: str, record: Record) -> AsyncIterator[ServerAddress]:
        """Load a model's server, and hold a lease on it within the block."""
        _, entries = self._route(model, record)
        has_price = any(entry.config.price.highest for entry in entries)
        if record.caller.tokens_per_day or (has_price and has_allowance(record.caller)):
            cause = "This key has an allowance, and /upstream cannot count tokens."
            raise Forbidden(cause, "Use the gateway's own routes.")
        if servers := [entry for entry in entries if may_be_server(entry)]:
            async with dispatch.leased(self.fleet, servers, record) as loaded:
                if loaded.address:
                    yield loaded.address
                    return
        raise InvalidRequest(
            "This model's engine is not a server.", "Give it one that is, such as llama-server."
        )

    async def voices(self, model: str, record: Record) -> object:
        """List the voices of a speech model. A server gives its own list."""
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
        # An image's tokens can be estimated without loading it, but not a video's or a file's.
        kinds = "video", "document"
        request = await media.with_media(self.media, request, self.config.limits, record, kinds)
        request = request if self.web_search() else without_search(request, record)
        request = structs.replace(route.applied(request), exact_count=True)
        return await self._counter.count(entries, request)

    def _route(
        self, asked: str, record: Record, operation: str = ""
    ) -> tuple[Route, list[CatalogEntry]]:
        record.asked_for(asked, operation)
        route = self.catalog.route(asked, record.caller)
        # A key that may use only a preset has no say in how long its model stays loaded.
        may_keep_alive = route.name == route.model or record.caller.may_use(route.model)
        record.routed(route.name, may_keep_alive=may_keep_alive)
        self._salts.assign(record)
        if self._tracer:
            self._tracer.begin(record)
        record.pass_on({"via": self._hops.via(record.relay.get("via", ""), record.model)})
        self.activity.live[record.id] = record
        return route, self.catalog.models[route.model]

    def ended(self, record: Record, *, listed: bool = True) -> None:
        """Count a request, and write its log line. If it is `listed`, the dashboard shows it."""
        now = time.monotonic()
        report = RequestReport.of(record, now, cache_miss=self.misses.note(record))
        self.metrics.ended(record, now)
        self.usage.add(record, now)
        self._allowances.release(record)
        if listed:
            self.activity.ended(record, report, now)
            if record.has_failed:
                self.fleet.journal.note_failed_request(report)
        if self._tracer and record.api != "refused":
            self._tracer.end(record, now)
        facts = structs.asdict(report) | {"time": None, "left_out": record.left_out}
        if record.asked == record.model:
            del facts["asked"]
        log.info("request", **{name: value for name, value in facts.items() if value})
