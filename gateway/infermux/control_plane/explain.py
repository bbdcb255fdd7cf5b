"""A dry run of routing and scheduling."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane import reports
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import DownloadFailed, InfermuxError
from infermux.core.offload import Split
from infermux.core.request import Modality
from infermux.request_path.demands import Demands
from infermux.request_path.search import VariantSearch
from infermux.scheduling.decision import Decision, has_slot
from infermux.scheduling.state import Ticket
from infermux.weights.metadata import file_sizes

# Longer than a listing waits, to allow for a slow hub or an engine that is slow to find its cards.
_TIMEOUT_SECONDS = 30


class Question(Struct, forbid_unknown_fields=True):
    model: str = ""
    image: bool = False
    audio: bool = False
    tokens: Annotated[int, Meta(ge=0)] = 0


class Explanation(Struct, kw_only=True):
    model: str
    # Use an instance now; wait for it or for room; load one; fetch the weights first; or refuse.
    action: Literal["use", "wait", "load", "fetch", "refuse"] = "refuse"
    variant: str | None = None
    engine: str | None = None
    devices: list[str] = []
    context: int | None = None
    memory: dict[str, int] = {}
    split: Split | None = None
    # The weights' files, with their sizes.
    files: dict[str, int] = {}
    # Whether the model fits in memory. None if that is known only after a download.
    fits: bool | None = None
    evicts: list[reports.InstanceReport] = []
    # Why each other variant lost.
    others: dict[str, str] = {}
    # An engine that would let a refused model run.
    engine_to_install: str | None = None


async def explain(
    gateway: Gateway, question: Question, entries: Sequence[CatalogEntry] = ()
) -> Explanation:
    """Say where a request would go now. Nothing is loaded or evicted; only headers are fetched."""
    fleet, entries = gateway.fleet, entries or gateway.catalog.select(question.model)
    await fleet.resolve_local(entries, _TIMEOUT_SECONDS)
    asked: dict[Modality, bool] = {"text": True, "image": question.image, "audio": question.audio}
    search = VariantSearch(fleet, entries, Demands(frozenset(m for m in asked if asked[m])))
    search.tokens = dict.fromkeys(entries, question.tokens)
    for entry in entries:
        if entry.problem and not entry.variant and not isinstance(entry.problem, DownloadFailed):
            search.ruled_out[entry] = entry.problem
    answer, decision = Explanation(model=entries[0].model), Decision()
    winner: CatalogEntry | None = None
    while winner is None:
        if ticket := await search.ticket(fetch=False):
            decision = fleet.scheduler.explain(ticket, time.monotonic())
            search.ruled_out |= {fleet.entry_of(s): why for s, why in decision.refused.items()}
            winner = fleet.entry_of(decision.variant) if decision.variant else None
        elif not (unfetched := search.unfetched) or unfetched in search.ruled_out:
            break
        else:
            try:
                decision, winner = await _preview(gateway, unfetched, question, answer), unfetched
            except InfermuxError as error:
                search.ruled_out[unfetched] = error

    if winner:
        answer.variant, answer.action = winner.name, "wait" if winner.variant else "fetch"
        answer.engine = decision.variant.spec.engine if decision.variant else winner.config.engine
        answer.fits = True if decision.variant else None
    if winner and winner.variant and winner.variant.weights:
        answer.files = await asyncio.to_thread(file_sizes, winner.variant.weights)
    if place := decision.instance or decision.plan:
        answer.devices, answer.context = list(place.devices), place.context
        answer.memory, answer.split = place.claims, place.split
    if decision.instance and has_slot(decision.instance):
        answer.action = "use"
    elif decision.plan:
        if answer.action != "fetch":
            answer.action = "wait" if decision.plan.blocked else "load"
        answer.evicts = [reports.instance(gateway, victim) for victim in decision.plan.victims]
    answer.others = {
        entry.name: _why_not(entry, search, decision) for entry in entries if entry is not winner
    }
    if not winner:
        needed = (error.engine_to_install for error in search.ruled_out.values())
        answer.engine_to_install = next(filter(None, needed), None)
    return answer


async def _preview(
    gateway: Gateway, entry: CatalogEntry, question: Question, answer: Explanation
) -> Decision:
    """Decide where a variant would go once downloaded. Raises if it would be refused."""
    fleet, seen = gateway.fleet, None
    with contextlib.suppress(TimeoutError, DownloadFailed):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            seen = await entry.resolver.preview()
    answer.files, variant = seen or ({}, None)
    if variant is None:
        return Decision()
    scheduled = fleet.unregistered(entry, variant)
    decision = fleet.scheduler.explain(Ticket(((scheduled, question.tokens),)), time.monotonic())
    if decision.variant is None:
        answer.fits = False
        raise decision.refused[scheduled]
    return decision


def _why_not(entry: CatalogEntry, search: VariantSearch, decision: Decision) -> str:
    if entry in search.ruled_out:
        return str(search.ruled_out[entry])
    if any(busy.id == entry.id for busy in decision.busy):
        return "The room that it needs is in use."
    if entry.backoff and (left := entry.backoff.until - time.monotonic()) > 0:
        return f"It is cooling down for {left:.0f} s more, after: {entry.backoff.error}"
    if entry.variant is None:
        return "It has not been fetched, and an earlier variant will do."
    return "An earlier variant will do."
