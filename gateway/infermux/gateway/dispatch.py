"""One request's way to an engine: lease, run, and fall back."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import TypeVar

import structlog
from msgspec import structs

from infermux.catalog import Entry
from infermux.core.engine import Model
from infermux.core.errors import (
    ContextLengthExceeded,
    DiskError,
    DownloadFailed,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    NotAccepted,
)
from infermux.core.events import Event, Finish, Started
from infermux.core.operations import Answer, Task, operation_of
from infermux.core.request import Request
from infermux.gateway.contract import checked_answer, checked_events
from infermux.gateway.fleet import Fleet
from infermux.gateway.search import Search
from infermux.gateway.variants import Served
from infermux.hosting.upstream import Upstream
from infermux.observability.record import Record
from infermux.prompting.recovery import recovered
from infermux.routing.demands import Demands
from infermux.scheduling.state import Instance, Ticket

T = TypeVar("T")
log = structlog.get_logger()


def generate(
    fleet: Fleet, variants: Sequence[Served], request: Request, record: Record
) -> AsyncGenerator[Event, None]:
    """The events of one generation."""
    search = Search(fleet, variants, Demands.of(request), request)
    # A load balancer in front of several servers can keep a conversation on one by this.
    relay = record.relay | {"x-infermux-conversation": f"{search.conversation:08x}"}

    def run(model: Model, entry: Entry) -> AsyncGenerator[Event, None]:
        assert entry.resolved
        forward = entry.resolved.capabilities.forward
        prepared = structs.replace(
            request,
            model=entry.model,
            sampling=request.sampling.over(entry.config.defaults),
            extra={key: value for key, value in request.extra.items() if key in forward},
            relay=relay,
        )
        events = checked_events(model, prepared, record.engine)
        if entry.config.parser and request.prompt is None and isinstance(model, Upstream):
            return recovered(events, entry.config.parser, request)
        return events

    return _dispatch(fleet, search, run, record)


async def perform(fleet: Fleet, variants: Sequence[Served], task: Task, record: Record) -> Answer:
    search = Search(fleet, variants, Demands(operation=operation_of(task)), None)

    async def run(model: Model, entry: Entry) -> AsyncGenerator[Answer, None]:
        prepared = structs.replace(task, model=entry.model, relay=record.relay)
        yield await checked_answer(model, prepared, record.engine)

    (answer,) = [answer async for answer in _dispatch(fleet, search, run, record)]
    return answer


async def _dispatch(
    fleet: Fleet,
    search: Search,
    run: Callable[[Model, Entry], AsyncGenerator[T, None]],
    record: Record,
) -> AsyncGenerator[T, None]:
    """Until there is content, a failure moves the request to the next variant."""
    started = committed = retried = False
    metrics = fleet.metrics
    while True:
        ticket, instance = await _lease(fleet, search, record)
        served, leased = fleet.owner(instance.unit), time.monotonic()
        running = metrics.series(metrics.running, record.model)
        running.inc()
        try:
            fleet.using(instance)
            async with aclosing(run(fleet.runner.models[instance], served.entry)) as items:
                async for item in items:
                    if isinstance(item, Started):
                        if started:
                            continue
                        started = True
                    elif not committed:
                        committed, now = True, time.monotonic()
                        if not isinstance(item, Finish | Answer):
                            record.first_token = record.first_token or now
                            ticket.prefill_seconds = now - leased
                    if isinstance(item, Finish) and item.shortcuts:
                        metrics.shortcuts(record, item.shortcuts)
                    yield item
            served.cooling = None
            fleet.answered(instance)
            return
        except ContextLengthExceeded as error:
            if committed:
                raise
            if instance.devices and error.tokens > search.tokens.get(served, 0):
                # The same variant may have a larger window on another device.
                search.tokens[served] = error.tokens
            else:
                search.ruled_out[served] = error.fresh()
        except InvalidRequest:
            raise
        except InfermuxError as error:
            search.failed(served, error)
            if isinstance(error, EngineFailed):
                await fleet.failed(instance)
            if committed:
                raise
            log.warning("variant failed", variant=instance.unit.name, reason=str(error))
            if instance.leaving == "died" and instance.devices and not retried:
                # It is started again, if no other variant will do.
                retried = True
                del search.ruled_out[served]
        finally:
            running.dec()
            fleet.runner.release(ticket)
            fleet.cores.share()


async def _lease(fleet: Fleet, search: Search, record: Record) -> tuple[Ticket, Instance]:
    """Wait for an instance, and note in the record which it was, and why."""
    metrics, began = fleet.metrics, time.monotonic()
    waiting = metrics.series(metrics.waiting, record.model)
    waiting.inc()
    try:
        ticket, instance = await search.lease()
    finally:
        waiting.dec()
        record.passed_over |= {s.entry.name: error.code for s, error in search.ruled_out.items()}
    chosen = fleet.owner(instance.unit)
    for served, error in search.passed_over(ticket, chosen).items():
        record.passed_over[served.entry.name] = error.code
        if _is_failure(error) and served not in search.fell_back:
            search.fell_back.add(served)
            engine = served.unit.shape.engine if served.unit else ""
            metrics.fallbacks.labels(record.model, served.entry.name, engine).inc()
    record.variant, record.engine = chosen.entry.name, instance.unit.shape.engine
    record.device = ",".join(instance.devices) or "remote"
    if record.leased is None:
        record.leased = time.monotonic()
        record.load_seconds = max(min(instance.ready_at - began, instance.load_seconds), 0)
    return ticket, instance


def _is_failure(error: InfermuxError) -> bool:
    failures = EngineFailed | DownloadFailed | DiskError | InvalidModel
    return isinstance(error, failures) and not isinstance(error, NotAccepted)
