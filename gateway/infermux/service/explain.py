"""A dry run of routing and scheduling."""

import time
from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.catalog.entry import CatalogEntry
from infermux.core.request import Modality
from infermux.scheduling.decision import Decision, has_slot
from infermux.service import reports
from infermux.service.gateway import Gateway
from infermux.serving.demands import Demands
from infermux.serving.search import VariantSearch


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
    evicts: list[reports.InstanceReport] = []
    # Why each other variant lost.
    others: dict[str, str] = {}


async def explain(gateway: Gateway, question: Question) -> Explanation:
    """Where a request would go now. Nothing is downloaded, loaded or evicted."""
    fleet, entries = gateway.fleet, gateway.catalog.select(question.model)
    await gateway.fleet.resolve_local(entries)
    asked: dict[Modality, bool] = {"text": True, "image": question.image, "audio": question.audio}
    search = VariantSearch(fleet, entries, Demands(frozenset(m for m in asked if asked[m])))
    search.tokens = dict.fromkeys(entries, question.tokens)
    for entry in entries:
        if entry.problem and not entry.variant:
            search.ruled_out[entry] = entry.problem
    decision = Decision()
    while decision.variant is None and (ticket := await search.ticket(fetch=False)):
        decision = fleet.scheduler.explain(ticket, time.monotonic())
        search.ruled_out |= {
            fleet.entry_of(scheduled): why for scheduled, why in decision.refused.items()
        }

    answer = Explanation(model=entries[0].model)
    winner = fleet.entry_of(decision.variant) if decision.variant else search.unfetched
    if winner:
        answer.variant, answer.action = winner.name, "wait" if decision.variant else "fetch"
        answer.engine = decision.variant.spec.engine if decision.variant else winner.config.engine
    if place := decision.instance or decision.plan:
        answer.devices, answer.context = list(place.devices), place.context
        answer.memory = place.claims
    if decision.instance and has_slot(decision.instance):
        answer.action = "use"
    elif decision.plan:
        answer.action = "wait" if decision.plan.blocked else "load"
        answer.evicts = [reports.instance(gateway, victim) for victim in decision.plan.victims]
    answer.others = {
        entry.name: _why_not(entry, search, decision) for entry in entries if entry is not winner
    }
    return answer


def _why_not(entry: CatalogEntry, search: VariantSearch, decision: Decision) -> str:
    if entry in search.ruled_out:
        return str(search.ruled_out[entry])
    if any(busy.id == entry.id for busy in decision.busy):
        return "The room that it needs is in use."
    if entry.cooling and (left := entry.cooling.until - time.monotonic()) > 0:
        return f"It is cooling down for {left:.0f} s more, after: {entry.cooling.error}"
    if entry.variant is None:
        return "It has not been fetched, and an earlier variant will do."
    return "An earlier variant will do."
