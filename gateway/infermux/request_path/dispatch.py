"""One request's way to an engine: lease, run, and fall back."""

import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager
from typing import TypeVar, cast

import structlog
from msgspec import structs

from infermux.catalog.entry import CatalogEntry
from infermux.core.dialect import OperationSpec
from infermux.core.engine import Model, Variant
from infermux.core.errors import (
    ContextLengthExceeded,
    DiskError,
    DownloadFailed,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    NotAccepted,
    UnsupportedModality,
)
from infermux.core.events import Event, Finish, ReasoningDelta, Started, TextDelta, ToolCall
from infermux.core.extras import SAMPLER_HINTS, forwarded
from infermux.core.operations import Embed, GenerateImage, Rerank, Task, Transcript
from infermux.core.record import Record
from infermux.core.request import Modality, Request
from infermux.fleet.fleet import Fleet
from infermux.request_path import media, retrieval, tenants, tool_calls
from infermux.request_path.checks import checked_answer, checked_events, checked_pieces
from infermux.request_path.counting import Counter
from infermux.request_path.demands import Demands, check_size
from infermux.request_path.infill import as_tokens
from infermux.request_path.priorities import MOST_RESTARTS, held_back
from infermux.request_path.search import VariantSearch
from infermux.request_path.tokenizing import BY_TASK
from infermux.request_path.turn_markers import may_ban_openers, without_turn_openers
from infermux.scheduling.scheduler_loop import Preempted
from infermux.scheduling.state import Instance, Ticket

T = TypeVar("T")
# Fields that no reply depends on, so that a client is not told when they are not passed on.
_ABOUT_THE_CALLER = frozenset({"user", "metadata", "store"})

log = structlog.get_logger()


def generate(
    fleet: Fleet,
    counter: Counter,
    entries: Sequence[CatalogEntry],
    request: Request,
    record: Record,
) -> AsyncGenerator[Event, None]:
    """The events of one generation."""
    if not request.media():
        return _generate(fleet, counter, entries, request, record)[1]
    attempts = [frozenset[Modality](), *media.lighter(request)]

    async def events() -> AsyncGenerator[Event, None]:
        """If no variant takes the media in its history, one is given notes in their place."""
        for kinds in attempts:
            asked, begun = media.without(request, kinds, record), False
            search, attempt = _generate(fleet, counter, entries, asked, record)
            try:
                async with aclosing(attempt):
                    async for event in attempt:
                        begun = True
                        yield event
                return
            except InfermuxError as error:
                blind = any(
                    isinstance(why, UnsupportedModality) for why in search.ruled_out.values()
                )
                # One that could have seen it failed for another reason, which the client must hear.
                sighted = any(
                    entry.variant and asked.modalities() <= entry.variant.capabilities.modalities
                    for entry in entries
                )
                if begun or sighted or not blind or kinds == attempts[-1]:
                    if isinstance(error, UnsupportedModality) and not sighted:
                        raise media.explained(error, asked) from None
                    raise

    return events()


def _generate(
    fleet: Fleet,
    counter: Counter,
    entries: Sequence[CatalogEntry],
    request: Request,
    record: Record,
) -> tuple[VariantSearch, AsyncGenerator[Event, None]]:
    search = VariantSearch(fleet, entries, Demands.of(request), (request, counter), record)
    # A load balancer in front of several servers can keep a conversation on one by this.
    relay = record.relay | {"x-infermux-conversation": f"{search.conversation:08x}"}

    def run(model: Model, entry: CatalogEntry) -> AsyncGenerator[Event, None]:
        variant = entry.variant
        assert variant
        check_size(
            request, search.most_tokens, entry.config.context or variant.capabilities.context
        )
        prepared = structs.replace(
            entry.config.defaults.under(request),
            model=entry.model,
            extra=forwarded(request.extra, variant.capabilities.forward),
            relay=relay,
            adapter=request.adapter or entry.config.adapter,
            priority=record.priority,
            cache_salt=record.cache_salt,
        )
        for name in sorted(
            SAMPLER_HINTS.intersection(request.extra.keys() - prepared.extra.keys())
        ):
            record.leave_out(name)
        if request.infill or may_ban_openers(request, variant):
            return with_tokens(prepared, model, entry)
        return reply(prepared, model, variant)

    def reply(asked: Request, model: Model, variant: Variant) -> AsyncGenerator[Event, None]:
        ask = functools.partial(checked_events, model, engine=record.engine)
        if asked.prompt is None and tool_calls.needs_help(model, variant, asked):
            return tool_calls.helped(ask, model, variant, asked)
        return ask(asked)

    async def with_tokens(
        asked: Request, model: Model, entry: CatalogEntry
    ) -> AsyncGenerator[Event, None]:
        """For a request that needs the ids of some of the model's tokens."""
        assert entry.variant
        if asked.infill:
            asked = await as_tokens(asked, model, entry)
        else:
            asked = await without_turn_openers(asked, entry.variant)
        async with aclosing(reply(asked, model, entry.variant)) as events:
            async for event in events:
                yield event

    return search, _dispatch(fleet, search, run, record)


def perform(
    fleet: Fleet,
    entries: Sequence[CatalogEntry],
    operation: OperationSpec,
    task: Task,
    record: Record,
    *,
    in_pieces: bool,
) -> AsyncGenerator[object, None]:
    """The task's one answer, or the pieces of it."""
    demands = Demands(operation=None if type(task) in BY_TASK else operation.name)
    search = VariantSearch(fleet, entries, demands, record=record)

    def run(model: Model, entry: CatalogEntry) -> AsyncGenerator[object, None]:
        assert entry.variant
        extra = forwarded(task.extra, entry.variant.capabilities.forward)
        for name in task.extra.keys() - extra.keys() - _ABOUT_THE_CALLER:
            if task.extra[name] not in (None, "", [], {}):
                record.leave_out(name)
        prepared = structs.replace(task, model=entry.model, relay=record.relay, extra=extra)
        if entry.config.truncate and isinstance(prepared, Embed | Rerank | GenerateImage):
            prepared = structs.replace(prepared, truncate=True)
        if in_pieces:
            return checked_pieces(model, operation, prepared, record.engine)
        return whole(model, entry, prepared)

    async def whole(model: Model, entry: CatalogEntry, asked: Task) -> AsyncGenerator[object, None]:
        assert entry.variant
        ask = functools.partial(checked_answer, model, operation, engine=record.engine)
        if isinstance(asked, Embed | Rerank):
            yield await retrieval.answer(asked, entry.variant.capabilities, ask, record)
        else:
            yield await ask(asked)

    return _dispatch(fleet, search, run, record)


async def _dispatch(
    fleet: Fleet,
    search: VariantSearch,
    run: Callable[[Model, CatalogEntry], AsyncGenerator[T, None]],
    record: Record,
) -> AsyncGenerator[T, None]:
    """Until there is content, a failure moves the request to the next variant."""
    started = committed = retried = False
    metrics, search.restarts = fleet.metrics, MOST_RESTARTS
    while True:
        ticket, instance = await _lease(fleet, search, record)
        entry, leased = fleet.entry_of(instance.variant), time.monotonic()
        running = metrics.series(metrics.running, record.model)
        running.inc()
        lease = ExitStack()
        try:
            written = run(lease.enter_context(fleet.using(ticket, instance)), entry)
            items = watched = written
            if not instance.devices and len(search.entries) - len(search.ruled_out) > 1:
                items = watched = _unless_dead(written, instance, fleet)
            if ticket.preemptible:
                items = held_back(watched, ticket, fleet.scheduler_loop, record)
            async with aclosing(written), aclosing(watched), aclosing(items):
                async for item in items:
                    for name in item.left_out if isinstance(item, Started | Transcript) else ():
                        record.leave_out(name)
                    if isinstance(item, Started):
                        if started:
                            continue
                        started = True
                    elif not committed:
                        committed, now = True, time.monotonic()
                        if isinstance(item, TextDelta | ReasoningDelta | ToolCall):
                            record.first_token = record.first_token or now
                            ticket.prefill_seconds = now - leased
                    if isinstance(item, Finish):
                        if item.shortcuts:
                            metrics.generated(record, item.shortcuts)
                        salted = entry.variant and entry.variant.capabilities.salts_cache
                        if record.cache_is_contested and not salted:
                            # Every turn would look like a miss.
                            record.fingerprint = ()
                            yield cast(T, tenants.uncounted(item))
                            continue
                    yield item
            entry.clear_backoff()
            fleet.answered(instance)
            return
        except Preempted:
            search.restarts -= 1
            search.since = ticket.arrived if search.since is None else search.since
            metrics.series(metrics.preemptions, record.model).inc()
        except ContextLengthExceeded as error:
            if committed:
                raise
            if instance.devices and error.tokens > search.tokens.get(entry, 0):
                # The same variant may have a larger window on another device.
                search.tokens[entry] = error.tokens
            else:
                search.ruled_out[entry] = error.fresh()
        except InvalidRequest:
            raise
        except InfermuxError as error:
            search.failed(entry, error)
            if isinstance(error, EngineFailed):
                await fleet.failed(instance)
            if committed:
                raise
            reason = record.redacted(error)
            log.warning("variant failed", variant=instance.variant.name, reason=reason)
            if instance.leaving == "died" and instance.devices and not retried:
                # It is started again, if no other variant will do.
                retried = True
                del search.ruled_out[entry]
        finally:
            running.dec()
            lease.close()


async def _unless_dead(
    items: AsyncGenerator[T, None], instance: Instance, fleet: Fleet
) -> AsyncGenerator[T, None]:
    """Until there is content, give up on a server elsewhere that fails its health checks."""
    while True:
        async with fleet.scheduler_loop.while_alive(instance):
            if (item := await anext(items, None)) is None:
                return
        yield item
        if not isinstance(item, Started):
            break
    async for item in items:
        yield item


@asynccontextmanager
async def leased(
    fleet: Fleet, entries: Sequence[CatalogEntry], record: Record, operation: str | None = None
) -> AsyncIterator[Model]:
    """The model that a text request would get, which stays loaded meanwhile."""
    search = VariantSearch(fleet, entries, Demands(operation=operation), record=record)
    ticket, instance = await _lease(fleet, search, record)
    running = fleet.metrics.series(fleet.metrics.running, record.model)
    running.inc()
    try:
        with fleet.using(ticket, instance) as model:
            yield model
    finally:
        running.dec()


async def _lease(fleet: Fleet, search: VariantSearch, record: Record) -> tuple[Ticket, Instance]:
    """Wait for an instance, and note in the record which it was, and why."""
    metrics, began = fleet.metrics, time.monotonic()
    waiting = metrics.series(metrics.waiting, record.model)
    waiting.inc()
    try:
        ticket, instance = await search.lease()
    finally:
        waiting.dec()
        record.passed_over |= {s.name: error.code for s, error in search.ruled_out.items()}
    chosen = fleet.entry_of(instance.variant)
    for entry, error in search.passed_over(ticket, chosen).items():
        record.passed_over[entry.name] = error.code
        if _is_failure(error) and entry not in search.fell_back:
            search.fell_back.add(entry)
            engine = entry.variant.engine if entry.variant else ""
            metrics.fallbacks.labels(record.model, entry.name, engine).inc()
    record.variant, record.engine = chosen.name, instance.variant.spec.engine
    record.device = ",".join(instance.devices) or "remote"
    if record.leased is None:
        # Waking from sleep counts as a load.
        start = max(began, instance.ready_at - instance.load_seconds)
        record.waited("load", start, min(instance.ready_at, time.monotonic()))
        record.leased = time.monotonic()
    if record.passed_over:
        earlier = search.entries[: search.entries.index(chosen)]
        record.rerouted = any(entry.name in record.passed_over for entry in earlier)
    return ticket, instance


def _is_failure(error: InfermuxError) -> bool:
    failures = EngineFailed | DownloadFailed | DiskError | InvalidModel
    return isinstance(error, failures) and not isinstance(error, NotAccepted)
