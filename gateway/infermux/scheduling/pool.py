"""One instance for each variant, loaded on first use."""

import asyncio
import time
from collections.abc import Callable

import structlog

from infermux.catalog import Entry, Resolved
from infermux.core.engine import Device, Model, Placement
from infermux.core.errors import EngineFailed, InfermuxError

DEFAULT_CONTEXT = 65_536
log = structlog.get_logger()


def placement(entry: Entry, resolved: Resolved) -> Placement:
    config, own = entry.config, resolved.capabilities.context
    local = resolved.variant.weights is not None
    if local:
        own = min(own or 4096, DEFAULT_CONTEXT)
    return Placement(
        devices=(Device(id=config.devices[0] if config.devices else "cpu"),) if local else (),
        context=config.context or own,
        slots=config.slots or (4 if local else 64),
    )


class Pool:
    def __init__(self, on_load: Callable[[Entry, float], None]) -> None:
        self._on_load = on_load
        self._models: dict[Entry, asyncio.Future[Model]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def loaded(self, entry: Entry) -> bool:
        return entry in self._models and self._models[entry].done()

    async def model(self, entry: Entry) -> Model:
        if entry not in self._models:
            ready = self._models[entry] = asyncio.Future[Model]()
            task = asyncio.create_task(self._host(entry, ready))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(self._models[entry])

    async def _host(self, entry: Entry, ready: "asyncio.Future[Model]") -> None:
        try:
            resolved = await entry.resolve()
            began = time.monotonic()
            async with resolved.engine.open(resolved.variant, placement(entry, resolved)) as model:
                self._on_load(entry, time.monotonic() - began)
                ready.set_result(model)
                log.error("model died", model=entry.model, reason=await model.died())
        except Exception as error:
            if not isinstance(error, InfermuxError):
                error = EngineFailed(f"{entry.model} did not load: {error}")
            if not ready.done():
                ready.set_exception(error)
                ready.exception()
        finally:
            del self._models[entry]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
