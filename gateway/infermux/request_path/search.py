"""Finding the variants that may serve a request, and getting a lease on one."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from infermux.catalog.entry import CatalogEntry
from infermux.core.engine import Engine
from infermux.core.errors import (
    Cancelled,
    InfermuxError,
    ModelTooLarge,
    NoDevice,
    QueueFull,
    RateLimited,
)
from infermux.core.record import Phase, Record
from infermux.core.request import RANKS, Request
from infermux.core.variant import Capabilities, Variant
from infermux.fleet.advice import for_idle_cards
from infermux.fleet.fleet import Fleet
from infermux.request_path.allowances import Hold
from infermux.request_path.counting import Counter
from infermux.request_path.demands import Demands, conversation_key, max_prompt_tokens, unmet_demand
from infermux.request_path.refusal import combined
from infermux.scheduling.decision import windows
from infermux.scheduling.scheduler_loop import Refused
from infermux.scheduling.state import Instance, ScheduledVariant, Ticket


class VariantSearch:
    """A request's search for a variant. Each one that is ruled out keeps its reason."""

    def __init__(
        self,
        fleet: Fleet,
        entries: Sequence[CatalogEntry],
        demands: Demands,
        prompt: tuple[Request, Counter] | None = None,
        record: Record | None = None,
        hold: Hold | None = None,
    ) -> None:
        """With a `prompt`, tokens are counted before a load if they may not fit the window."""
        self._fleet = fleet
        self._demands = demands
        self._prompt = prompt
        self.hold = hold
        self._record = record or Record(api="")
        # How many more times the request may be preempted, and its first arrival if it has been.
        self.restarts = 0
        self.since: float | None = None
        tenant = self._record.caller.tenant
        self.conversation = conversation_key(prompt[0], tenant) if prompt else None
        self.entries = entries
        self.ruled_out: dict[CatalogEntry, InfermuxError] = {}
        # The prompt's length, for the variants whose tokenizer has measured it.
        self.tokens: dict[CatalogEntry, int] = {}
        # The variants that the latest ticket left out for an earlier request's failure.
        self._avoided: dict[CatalogEntry, InfermuxError] = {}
        # The servers that have answered this request with 429.
        self._busy: set[CatalogEntry] = set()
        # The variants whose failure has been counted as a fallback.
        self.fell_back: set[CatalogEntry] = set()
        # The variant that would have to be fetched next, in a dry run.
        self.unfetched: CatalogEntry | None = None

    @functools.cached_property
    def max_prompt_tokens(self) -> int:
        return max_prompt_tokens(self._prompt[0]) if self._prompt else 0

    async def ticket(self, *, fetch: bool = True) -> Ticket | None:
        """Make a ticket for the remaining variants, fetching one only if no earlier one will do."""
        now = time.monotonic()
        self._avoided = {
            entry: self._unmet_demand(entry.variant) or entry.backoff.error
            for entry in self.entries
            if entry.backoff and entry.is_backing_off(now)
        }
        # Variants that are cooling down are tried only if no other remains.
        for cooling in (False, True):
            candidates: list[tuple[ScheduledVariant, int]] = []
            # True once a variant has been skipped that is busy, or might serve if it were fetched.
            could_serve = False
            for entry in self.entries:
                could_serve |= entry in self._busy
                if entry in self.ruled_out or entry.is_backing_off(now) != cooling:
                    continue
                if self.hold and (spent := self.hold.refusal(entry)):
                    self.ruled_out[entry] = spent
                    continue
                if (variant := entry.variant) is None:
                    if self._rule_out_unfetched(entry):
                        continue
                    if candidates:
                        could_serve = True
                        continue
                    if not fetch:
                        self.unfetched = entry
                        return None
                    if (variant := await self._fetch(entry)) is None:
                        continue
                stale = variant.capabilities.adapters.get(self._demands.adapter or "")
                # The adapter may have been fixed since it was refused, and only a fetch checks
                # again.
                if stale and fetch and not self._fleet.instances_of(entry):
                    variant = await self._fetch(entry) or variant
                if refusal := self._unmet_demand(variant):
                    self.ruled_out[entry] = refusal
                    continue
                scheduled = self._fleet.register(entry, variant)
                if could_serve and not (scheduled.spec.devices or entry.config.spill):
                    continue
                # Counting may load a tokenizer, so it is only for a model that would be loaded.
                cold = not scheduled.instances and not (candidates and candidates[0][0].instances)
                if cold and self.max_prompt_tokens >= scheduled.spec.window(
                    scheduled.spec.least_context
                ):
                    await self._count(entry, scheduled)
                candidates.append((scheduled, self.tokens.get(entry, 0)))
            if candidates:
                return self._ticket_for(tuple(candidates))
            self._avoided = {}
        return None

    def _ticket_for(self, candidates: tuple[tuple[ScheduledVariant, int], ...]) -> Ticket:
        record, ticket = self._record, Ticket(candidates, self.conversation, since=self.since)
        ticket.rank, ticket.keep_alive = RANKS[record.priority], record.keep_alive
        ticket.key = record.caller.identity
        ticket.preemptible = self.restarts > 0 and record.priority == "low"
        return ticket

    async def lease(self) -> tuple[Ticket, Instance]:
        """Wait for an instance. The caller must release the ticket."""
        scheduler_loop = self._fleet.scheduler_loop
        while ticket := await self.ticket():
            entries = [self._fleet.entry_of(scheduled) for scheduled, _ in ticket.candidates]
            try:
                with self._waiting("queue", entries):
                    instance = await scheduler_loop.acquire(ticket)
                hold = self.hold
                if not hold or hold.take_money(self._fleet.entry_of(instance.variant)):
                    return ticket, instance
                # The key's other requests may spend the rest of its money, so this one waits.
                scheduler_loop.release(ticket)
                await hold.wait_for_money()
            except Refused as refusal:
                for scheduled, reason in refusal.reasons.items():
                    self.ruled_out[self._fleet.entry_of(scheduled)] = reason
                if any(isinstance(reason, QueueFull) for reason in refusal.reasons.values()):
                    break
            except BaseException:
                scheduler_loop.release(ticket)
                raise
        raise self.failure()

    @contextlib.contextmanager
    def _waiting(self, phase: Phase, entries: list[CatalogEntry]) -> Iterator[None]:
        """Note a wait in the record, with the variants' downloads and loads during it."""
        began = time.monotonic()
        try:
            with self._record.waiting(phase, tuple(entry.id for entry in entries)):
                yield
        finally:
            for entry in entries:
                for stage in entry.resolver.progress.since(began):
                    self._record.waited(*stage)

    def passed_over(
        self, ticket: Ticket, chosen: CatalogEntry
    ) -> dict[CatalogEntry, InfermuxError]:
        """Return the reason that each other variant lost the lease to `chosen`."""
        preferred = itertools.takewhile(lambda entry: entry is not chosen, self.entries)
        avoided = {entry: self._avoided[entry] for entry in preferred if entry in self._avoided}
        refused = {self._fleet.entry_of(scheduled): why for scheduled, why in ticket.passed.items()}
        return avoided | self.ruled_out | refused

    def failure(self) -> InfermuxError:
        reasons = {s.name: self.ruled_out[s] for s in self.entries if s in self.ruled_out}
        error = combined(self.entries[0].model, reasons).fresh()
        if isinstance(error, ModelTooLarge | NoDevice):
            advice = for_idle_cards(self._fleet.inventory)
            if advice and not self._has_install_hint(advice.devices):
                return type(error)(str(error), str(advice))
        return error

    def _has_install_hint(self, idle_devices: Sequence[str]) -> bool:
        """Whether a reason already has the command. An installable engine's refusal gives it."""
        known = self._fleet.inventory.known
        refusing = {name for device in idle_devices for name in known[device].refusals}
        return any(why.engine_to_install for why in self.ruled_out.values()) or any(
            engine.is_installable and engine.name in refusing
            for entry, why in self.ruled_out.items()
            for engine in _possible_engines(entry)
            if isinstance(why, NoDevice) and not entry.resolver.unavailable(engine)
        )

    def failed(self, entry: CatalogEntry, error: InfermuxError) -> None:
        """Rule a variant out, and have other requests avoid it for a while."""
        # An engine's frames often hold its error, which makes a cycle that keeps the request.
        self.ruled_out[entry] = error.with_traceback(None).fresh()
        if isinstance(error, RateLimited) and not error.is_lasting:
            # The server is only busy, which is no reason to send anyone's prompt elsewhere.
            self._busy.add(entry)
            return
        entry.back_off(error)

    def _unmet_demand(self, variant: Variant | None) -> InfermuxError | None:
        if variant is None:
            return None
        capabilities, operations = variant.capabilities, self._fleet.operations
        return unmet_demand(self._demands, capabilities, variant.engine, operations)

    def _rule_out_unfetched(self, entry: CatalogEntry) -> bool:
        """Rule a variant out before its download, if its config or the devices already do."""
        refusal: InfermuxError | None = None
        if modalities := entry.resolver.modalities:
            declared = Capabilities(modalities=modalities)
            engine = next(iter(entry.resolver.engines))
            refusal = unmet_demand(Demands(self._demands.modalities), declared, engine, {})
        refusal = refusal or self._fleet.no_device(entry)
        if refusal:
            self.ruled_out[entry] = refusal
        return refusal is not None

    async def _fetch(self, entry: CatalogEntry) -> Variant | None:
        try:
            with self._waiting("download", [entry]):
                return await self._fleet.fetch(entry, self._record.caller)
        except (Cancelled, QueueFull):
            raise
        except InfermuxError as error:
            self.failed(entry, error)
        return None

    async def _count(self, entry: CatalogEntry, scheduled: ScheduledVariant) -> None:
        """Measure a prompt that may be too long, before anything is loaded or evicted for it."""
        if entry in self.tokens or not self._prompt:
            return
        request, counter = self._prompt
        sizes = windows(scheduled, self._fleet.scheduler.ledger)
        if sizes and self.max_prompt_tokens >= min(sizes):
            try:
                count, is_exact = await counter.measure(entry, request)
                # Another program may render the template a little differently.
                sure = is_exact or count * 0.9 >= max(sizes)
                self.tokens[entry] = count if sure else int(count * 0.9)
            except Exception:
                # The engine will meet the same problem with the model loaded, and report it.
                self.tokens[entry] = 0


def may_be_server(entry: CatalogEntry) -> bool:
    return any(engine.hosting in ("server", "remote") for engine in _possible_engines(entry))


def _possible_engines(entry: CatalogEntry) -> Iterable[Engine]:
    engines = entry.resolver.engines
    return [engines[entry.variant.engine]] if entry.variant else engines.values()
