"""Finding the variants that may serve a request, and getting a lease on one."""

import functools
import itertools
import time
from collections.abc import Sequence

from infermux.catalog import Resolved
from infermux.core.backoff import backed_off
from infermux.core.engine import Capabilities, TokenCounter
from infermux.core.errors import (
    InfermuxError,
    QueueFull,
)
from infermux.core.request import Request
from infermux.gateway.fleet import Fleet
from infermux.gateway.variants import Served
from infermux.routing.demands import Demands, conversation_key, most_tokens, unmet
from infermux.routing.refusal import combined
from infermux.scheduling.choice import windows
from infermux.scheduling.runner import Refused
from infermux.scheduling.state import Instance, Ticket, Unit


class Search:
    """A request's search for a variant. Each one that is ruled out keeps its reason."""

    def __init__(
        self, fleet: Fleet, variants: Sequence[Served], demands: Demands, request: Request | None
    ) -> None:
        self._fleet = fleet
        self._demands = demands
        self._request = request
        self.conversation = conversation_key(request) if request else None
        self.variants = variants
        self.ruled_out: dict[Served, InfermuxError] = {}
        # The prompt's length, for the variants whose tokenizer has measured it.
        self.tokens: dict[Served, int] = {}
        # The variants that the latest ticket left out for an earlier request's failure.
        self._avoided: dict[Served, InfermuxError] = {}
        # The variants whose failure has been counted as a fallback.
        self.fell_back: set[Served] = set()
        # The variant that would have to be fetched next, in a dry run.
        self.unfetched: Served | None = None

    @functools.cached_property
    def _guess(self) -> int:
        return most_tokens(self._request) if self._request else 0

    async def ticket(self, *, fetch: bool = True) -> Ticket | None:
        """A ticket for the variants that remain. One is fetched only if none before it will do."""
        now = time.monotonic()
        self._avoided = {
            served: self._unmet(served.entry.resolved) or served.cooling.error
            for served in self.variants
            if served.cooling and served.is_cooling(now)
        }
        # Variants that are cooling down are tried only if no other remains.
        for cooling in (False, True):
            candidates: list[tuple[Unit, int]] = []
            for served in self.variants:
                if served in self.ruled_out or served.is_cooling(now) != cooling:
                    continue
                if (resolved := served.entry.resolved) is None:
                    if self._rule_out_unfetched(served) or candidates:
                        continue
                    if not fetch:
                        self.unfetched = served
                        return None
                    if (resolved := await self._fetch(served)) is None:
                        continue
                if refusal := self._unmet(resolved):
                    self.ruled_out[served] = refusal
                    continue
                unit = self._fleet.unit(served, resolved)
                # Counting may load a tokenizer, so it is only for a model that would be loaded.
                cold = not unit.instances and not (candidates and candidates[0][0].instances)
                if cold and self._guess >= unit.shape.window(unit.shape.least_context):
                    await self._count(served, unit, resolved)
                candidates.append((unit, self.tokens.get(served, 0)))
            if candidates:
                return Ticket(tuple(candidates), self.conversation)
            self._avoided = {}
        return None

    async def lease(self) -> tuple[Ticket, Instance]:
        """Wait for an instance. The caller must release the ticket."""
        runner = self._fleet.runner
        while ticket := await self.ticket():
            try:
                return ticket, await runner.acquire(ticket)
            except Refused as refusal:
                for unit, reason in refusal.reasons.items():
                    self.ruled_out[self._fleet.owner(unit)] = reason
                if any(isinstance(reason, QueueFull) for reason in refusal.reasons.values()):
                    break
            except BaseException:
                runner.release(ticket)
                raise
        raise self.failure()

    def passed_over(self, ticket: Ticket, chosen: Served) -> dict[Served, InfermuxError]:
        """Why the ticket's lease is on `chosen`, and not on another variant."""
        preferred = itertools.takewhile(lambda served: served is not chosen, self.variants)
        avoided = {served: self._avoided[served] for served in preferred if served in self._avoided}
        refused = {self._fleet.owner(unit): why for unit, why in ticket.passed.items()}
        return avoided | self.ruled_out | refused

    def failure(self) -> InfermuxError:
        reasons = {s.entry.name: self.ruled_out[s] for s in self.variants if s in self.ruled_out}
        return combined(self.variants[0].entry.model, reasons).fresh()

    def failed(self, served: Served, error: InfermuxError) -> None:
        """Rule a variant out, and have other requests avoid it for a while."""
        # An engine's frames often hold its error, which makes a cycle that keeps the request.
        self.ruled_out[served] = error.with_traceback(None).fresh()
        served.cooling = backed_off(served.cooling, error.fresh(), time.monotonic())

    def _unmet(self, resolved: Resolved | None) -> InfermuxError | None:
        if resolved is None:
            return None
        return unmet(self._demands, resolved.capabilities, resolved.engine.name)

    def _rule_out_unfetched(self, served: Served) -> bool:
        """Spare a download that the config and the devices already show to be of no use."""
        entry = served.entry
        refusal: InfermuxError | None = None
        if entry.modalities:
            declared = Capabilities(modalities=entry.modalities)
            refusal = unmet(Demands(self._demands.modalities), declared, entry.engines[0].name)
        refusal = refusal or self._fleet.no_device(entry)
        if refusal:
            self.ruled_out[served] = refusal
        return refusal is not None

    async def _fetch(self, served: Served) -> Resolved | None:
        fleet = self._fleet
        if fleet.fetching >= fleet.scheduler.queue_limit:
            raise QueueFull.of(fleet.fetching)
        fleet.fetching += 1
        try:
            return await served.entry.resolve()
        except InfermuxError as error:
            self.failed(served, error)
        finally:
            fleet.fetching -= 1
        return None

    async def _count(self, served: Served, unit: Unit, resolved: Resolved) -> None:
        """Measure a prompt that may be too long, before anything is loaded or evicted for it."""
        engine, request = resolved.engine, self._request
        if served in self.tokens or not request:
            return
        sizes = windows(unit, self._fleet.scheduler.ledger)
        if sizes and self._guess >= min(sizes):
            try:
                count = await self._fleet.counter.measure(resolved, request) or 0
                # Another program may render the template a little differently.
                sure = isinstance(engine, TokenCounter) or count * 0.9 > max(sizes)
                self.tokens[served] = count if sure else 0
            except Exception:
                # The engine will meet the same problem with the model loaded, and report it.
                self.tokens[served] = 0
