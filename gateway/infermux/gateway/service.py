"""The gateway, without HTTP."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

import structlog
from msgspec import structs

from infermux.catalog import Entry, Resolved, build_catalog
from infermux.config.schema import Config
from infermux.core.errors import InfermuxError
from infermux.core.events import Event, Finish, Started
from infermux.core.request import Request
from infermux.gateway.choices import all_choices
from infermux.gateway.contract import checked_events
from infermux.observability.metrics import Metrics
from infermux.observability.record import Record
from infermux.registry import Plugins
from infermux.routing.demands import Demands, unmet
from infermux.routing.names import Names
from infermux.scheduling.pool import Pool, placement

log = structlog.get_logger()


class Gateway:
    def __init__(self, config: Config, plugins: Plugins) -> None:
        self.config = config
        self.catalog = build_catalog(config, plugins)
        self.names = Names(config)
        self.metrics = Metrics()
        self.pool = Pool(self._loaded)
        # Set once every preload has finished or failed.
        self.settled = asyncio.Event()
        self.preload_errors: dict[str, InfermuxError] = {}
        self.started = int(time.time())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        preloading = asyncio.create_task(self._preload())
        try:
            yield
        finally:
            preloading.cancel()
            await self.pool.close()

    async def _preload(self) -> None:
        for entries in self.catalog.values():
            for entry in entries:
                try:
                    if entry.config.preload:
                        await self.pool.model(entry)
                except InfermuxError as error:
                    self.preload_errors[entry.model] = error
        self.settled.set()

    def _loaded(self, entry: Entry, seconds: float) -> None:
        assert entry.resolved
        engine = entry.resolved.engine.name
        self.metrics.load_time.labels(entry.model, entry.name, engine).observe(seconds)
        gauge = self.metrics.loaded.labels(entry.model, entry.name)
        gauge.set_function(lambda: self.pool.loaded(entry))
        log.info("loaded", model=entry.model, engine=engine, seconds=round(seconds, 2))

    def generate(
        self, requests: Sequence[Request], n: int, record: Record
    ) -> AsyncGenerator[Event, None]:
        record.model = self.names.find(requests[0].model)
        return all_choices(requests, n, lambda request: self._generate(request, record))

    async def _choose(self, request: Request, model: str) -> tuple[Entry, Resolved]:
        refusals = []
        for entry in self.catalog[model]:
            resolved = entry.resolved or await entry.resolve()
            refusal = unmet(Demands.of(request), resolved.capabilities, resolved.engine.name)
            if refusal is None:
                return entry, resolved
            refusals.append(refusal)
        raise refusals[0]

    async def _generate(self, request: Request, record: Record) -> AsyncGenerator[Event, None]:
        with self.metrics.waiting.labels(record.model).track_inprogress():
            entry, resolved = await self._choose(request, record.model)
            model = await self.pool.model(entry)
        record.variant, record.engine = entry.name, resolved.engine.name
        record.device = ",".join(d.id for d in placement(entry, resolved).devices) or "remote"
        record.leased = record.leased or time.monotonic()
        forward = resolved.capabilities.forward
        request = structs.replace(
            request,
            model=record.model,
            sampling=request.sampling.over(entry.config.defaults),
            extra={key: value for key, value in request.extra.items() if key in forward},
        )
        with self.metrics.running.labels(record.model).track_inprogress():
            async with aclosing(checked_events(model, request, record.engine)) as events:
                async for event in events:
                    if record.first_token is None and not isinstance(event, Started | Finish):
                        record.first_token = time.monotonic()
                    yield event
