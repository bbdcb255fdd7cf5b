"""One request's way to an engine: lease, run, and fall back."""

import functools
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, TypeVar, cast

import structlog
from msgspec import structs

from infermux.catalog.entry import CatalogEntry
from infermux.core.dialect import OperationSpec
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
from infermux.core.model import Model
from infermux.core.operations import Embed, GenerateImage, Rerank, Task, Transcript
from infermux.core.record import Record
from infermux.core.request import NO_THINKING_BUDGET, Modality, ReplyProgress, Request
from infermux.fleet.fleet import Fleet
from infermux.request_path import media, retrieval, tool_calls
from infermux.request_path.allowances import Hold
from infermux.request_path.checks import checked_answer, checked_events, checked_pieces
from infermux.request_path.counting import Counter
from infermux.request_path.demands import Demands, check_size
from infermux.request_path.infill import as_tokens
from infermux.request_path.loops import ending_loops
from infermux.request_path.priorities import MAX_RESTARTS, held_back
from infermux.request_path.search import VariantSearch
from infermux.request_path.tally import AttemptTally
from infermux.request_path.tokenizing import BY_TASK
from infermux.request_path.turn_markers import may_ban_openers, without_turn_openers
from infermux.scheduling.scheduler_loop import Preempted
from infermux.scheduling.state import Instance, Ticket

T = TypeVar("T")
# Fields that no reply depends on, so that a client is not told when they are not passed on.
_METADATA_FIELDS = frozenset({"user", "metadata", "store"})

log = structlog.get_logger()


def generate(
    fleet: Fleet,
    counter: Counter,
    entries: Sequence[CatalogEntry],
    record: Record,
    hold: Hold | None,
    request: Request,
) -> AsyncGenerator[Event, None]:
    """Return the events of one generation."""

    def search_for(asked: Request) -> VariantSearch:
        return VariantSearch(fleet, entries, Demands.of(asked), (asked, counter), record, hold)

    if not request.media():
        return _generate(fleet, counter, search_for(request), request, record)
    attempts = [frozenset[Modality](), *media.droppable_modalities(request)]

    async def events() -> AsyncGenerator[Event, None]:
        """If no variant takes the history's media, try again with notes in their place."""
        for kinds in attempts:
            asked = media.without(request, kinds, record) if kinds else request
            search, begun = search_for(asked), False
            try:
                async with aclosing(_generate(fleet, counter, search, asked, record)) as attempt:
                    async for event in attempt:
                        begun = True
                        yield event
                return
            except InfermuxError as error:
                reasons = search.ruled_out.values()
                is_refused = any(isinstance(why, UnsupportedModality) for why in reasons)
                # If a variant takes these media, it failed for a reason that the client must hear.
                is_supported = any(
                    entry.variant and asked.modalities() <= entry.variant.capabilities.modalities
                    for entry in entries
                )
                if begun or is_supported or not is_refused or kinds == attempts[-1]:
                    if isinstance(error, UnsupportedModality) and not is_supported:
                        raise media.explain_images(error, asked) from None
                    raise

    return events()


def _generate(
    fleet: Fleet, counter: Counter, search: VariantSearch, request: Request, record: Record
) -> AsyncGenerator[Event, None]:
    # With this header, a load balancer can keep a conversation on one of its servers.
    relay = record.relay | {"x-infermux-conversation": f"{search.conversation:08x}"}

    def run(
        model: Model, entry: CatalogEntry, progress: ReplyProgress
    ) -> AsyncGenerator[Event, None]:
        variant = entry.variant
        assert variant
        window = entry.config.context or variant.capabilities.context
        check_size(request, search.max_prompt_tokens, window)
        prepared = structs.replace(
            entry.config.defaults.under(request),
            model=entry.model,
            extra=forwarded(request.extra, variant.capabilities.forward),
            relay=relay,
            adapter=request.adapter or entry.config.adapter,
            priority=record.priority,
            cache_salt=record.cache_salt,
            progress=progress,
        )
        dropped = request.extra.keys() - prepared.extra.keys()
        for name in sorted(dropped.intersection(SAMPLER_HINTS)):
            record.leave_out(name)
        if request.infill or may_ban_openers(request, variant):
            return with_tokens(prepared, model, entry)
        return reply(prepared, model, entry)

    def reply(asked: Request, model: Model, entry: CatalogEntry) -> AsyncGenerator[Event, None]:
        assert entry.variant
        ask: tool_calls.Ask = functools.partial(checked_events, model, engine=record.engine)
        if asked.prompt is None and tool_calls.needs_gateway(model, entry.variant, asked):
            ask = functools.partial(tool_calls.reply_with_tools, ask, model, entry.variant)
        events = ending_loops(ask, asked, functools.partial(counter.count, [entry]))
        has_budget = asked.thinking_budget not in (None, NO_THINKING_BUDGET)
        return _noting_unkept_budget(events, record) if has_budget and asked.messages else events

    async def with_tokens(
        asked: Request, model: Model, entry: CatalogEntry
    ) -> AsyncGenerator[Event, None]:
        """Reply to a request that first needs the ids of some of the model's tokens."""
        assert entry.variant
        if asked.infill:
            asked = await as_tokens(asked, model, entry)
        else:
            asked = await without_turn_openers(asked, entry.variant)
        async with aclosing(reply(asked, model, entry)) as events:
            async for event in events:
                yield event

    return _dispatch(fleet, search, run, record, request)


async def _noting_unkept_budget(
    events: AsyncGenerator[Event, None], record: Record
) -> AsyncGenerator[Event, None]:
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Started) and not event.limits_thinking:
                record.leave_out("thinking_budget")
            yield event


def perform(
    fleet: Fleet,
    entries: Sequence[CatalogEntry],
    operation: OperationSpec,
    task: Task,
    record: Record,
    hold: Hold | None,
    *,
    in_pieces: bool,
) -> AsyncGenerator[object, None]:
    """Return a stream of the task's one answer, or of its pieces."""
    demands = Demands(operation=None if type(task) in BY_TASK else operation.name)
    search = VariantSearch(fleet, entries, demands, record=record, hold=hold)

    def run(model: Model, entry: CatalogEntry, _: ReplyProgress) -> AsyncGenerator[object, None]:
        assert entry.variant
        extra = forwarded(task.extra, entry.variant.capabilities.forward)
        for name in task.extra.keys() - extra.keys() - _METADATA_FIELDS:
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
    run: Callable[[Model, CatalogEntry, ReplyProgress], AsyncGenerator[T, None]],
    record: Record,
    generation: Request | None = None,
) -> AsyncGenerator[T, None]:
    """Lease an instance and run on it. Until there is content, a failure tries the next variant."""
    started = committed = retried = False
    metrics, search.restarts = fleet.metrics, MAX_RESTARTS
    while True:
        ticket, instance = await _lease(fleet, search, record)
        entry, leased = fleet.entry_of(instance.variant), time.monotonic()
        tally, progress, was_preempted = None, ReplyProgress(), False
        if search.hold:
            search.hold.note_window(instance.context)
        with _using(fleet, ticket, instance, record) as model:
            try:
                written: AsyncGenerator[Any, None] = run(model, entry, progress)
                if generation:
                    tally = AttemptTally(generation, progress, entry.config.price, record)
                    written = tally.counting(written)
                items = watched = written
                if not instance.devices and len(search.entries) - len(search.ruled_out) > 1:
                    items = watched = _unless_dead(written, instance, fleet)
                if ticket.preemptible:
                    items = held_back(watched, ticket, fleet.scheduler_loop, record)
                async with aclosing(written), aclosing(watched), aclosing(items):
                    async for item in items:
                        if isinstance(item, Started | Transcript):
                            for name in item.left_out:
                                record.leave_out(name)
                        if isinstance(item, Started):
                            if started:
                                continue
                            started = True
                        elif not committed:
                            committed, now = True, time.monotonic()
                            if isinstance(item, TextDelta | ReasoningDelta | ToolCall):
                                record.produced_token(now)
                                ticket.prefill_seconds = now - leased
                        if isinstance(item, Finish) and tally:
                            tally.note_delivered(item)
                            yield cast(T, _finished(fleet, entry, item, record))
                        else:
                            yield item
                entry.clear_backoff()
                fleet.answered(instance)
                return
            except Preempted:
                was_preempted = True
                search.restarts -= 1
                search.since = ticket.arrived if search.since is None else search.since
                metrics.series(metrics.preemptions, record.model).inc()
            except ContextLengthExceeded as overflow:
                if committed:
                    raise
                if instance.devices and overflow.tokens > search.tokens.get(entry, 0):
                    # The same variant may have a larger window on another device.
                    search.tokens[entry] = overflow.tokens
                else:
                    search.ruled_out[entry] = overflow.fresh()
            except InvalidRequest:
                raise
            except InfermuxError as raised:
                # An engine's frames often hold its error, a cycle that would keep the request.
                raised.with_traceback(None)
                error = fleet.scheduler_loop.failures.get(instance, raised).fresh()
                search.failed(entry, error)
                if isinstance(error, EngineFailed):
                    await fleet.failed(instance)
                if committed:
                    raise error.fresh() from None
                reason = record.redacted(error)
                log.warning("variant failed", variant=instance.variant.name, reason=reason)
                if instance.leaving == "died" and instance.devices and not retried:
                    # The instance is started again, if no other variant will do.
                    retried = True
                    del search.ruled_out[entry]
            finally:
                if tally:
                    tally.end(was_preempted=was_preempted, was_delivered=committed)


def _finished(fleet: Fleet, entry: CatalogEntry, finish: Finish, record: Record) -> Finish:
    """Count a reply's statistics, and hide a cache hit that may be on another tenant's prompt."""
    record.billed(entry.config.price.cost_of(finish.usage))
    if finish.shortcuts:
        fleet.metrics.generated(record, finish.shortcuts)
    if finish.loop:
        record.looped(finish.loop)
        fleet.metrics.loops.labels(record.model, record.variant, record.engine, finish.loop).inc()
    if record.cache_is_contested and not (entry.variant and entry.variant.capabilities.salts_cache):
        # With no cached tokens, every turn would be reported as a cache miss.
        record.prepared(fingerprint=(), choices=record.choices)
        finish = structs.replace(finish, usage=structs.replace(finish.usage, cached=0))
    record.used_by_engine(finish.usage)
    return finish


async def _unless_dead(
    items: AsyncGenerator[T, None], instance: Instance, fleet: Fleet
) -> AsyncGenerator[T, None]:
    """Yield `items`, but give up on a remote that fails a health check before any content."""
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
    """Yield the model that a text request would get, and hold its lease within the block."""
    search = VariantSearch(fleet, entries, Demands(operation=operation), record=record)
    ticket, instance = await _lease(fleet, search, record)
    with _using(fleet, ticket, instance, record) as model:
        yield model


@contextmanager
def _using(fleet: Fleet, ticket: Ticket, instance: Instance, record: Record) -> Iterator[Model]:
    running = fleet.metrics.series(fleet.metrics.running, record.model)
    running.inc()
    try:
        with fleet.using(ticket, instance) as model:
            yield model
    finally:
        running.dec()


async def _lease(fleet: Fleet, search: VariantSearch, record: Record) -> tuple[Ticket, Instance]:
    """Wait for an instance, and tell the record which one was chosen, and why."""
    metrics, began = fleet.metrics, time.monotonic()
    waiting = metrics.series(metrics.waiting, record.model)
    waiting.inc()
    try:
        ticket, instance = await search.lease()
    finally:
        waiting.dec()
        for entry, error in search.ruled_out.items():
            record.ruled_out(entry.name, error)
    chosen = fleet.entry_of(instance.variant)
    for entry, error in search.passed_over(ticket, chosen).items():
        record.ruled_out(entry.name, error)
        if _is_failure(error) and entry not in search.fell_back:
            search.fell_back.add(entry)
            engine = entry.variant.engine if entry.variant else ""
            metrics.fallbacks.labels(record.model, entry.name, engine).inc()
    # Waking from sleep counts as a load.
    start = max(began, instance.ready_at - instance.load_seconds)
    record.waited("load", start, min(instance.ready_at, time.monotonic()))
    earlier = itertools.takewhile(lambda entry: entry is not chosen, search.entries)
    rerouted = any(entry.name in record.passed_over for entry in earlier)
    device = ",".join(instance.devices) or "remote"
    record.got_lease(
        chosen.name, instance.variant.spec.engine, device, chosen.config.price, rerouted=rerouted
    )
    return ticket, instance


def _is_failure(error: InfermuxError) -> bool:
    failures = EngineFailed | DownloadFailed | DiskError | InvalidModel
    return isinstance(error, failures) and not isinstance(error, NotAccepted)
