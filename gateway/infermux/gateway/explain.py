"""A dry run of routing and scheduling."""

import time
from typing import Annotated, Literal

from msgspec import Meta, Struct

from infermux.core.request import Modality
from infermux.gateway import reports
from infermux.gateway.search import Search
from infermux.gateway.service import Gateway
from infermux.gateway.variants import Served
from infermux.routing.demands import Demands
from infermux.scheduling.choice import Choice, has_slot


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
    fleet, variants = gateway.fleet, gateway.select(question.model)
    await gateway.look(variants)
    asked: dict[Modality, bool] = {"text": True, "image": question.image, "audio": question.audio}
    search = Search(fleet, variants, Demands(frozenset(m for m in asked if asked[m])), None)
    search.tokens = dict.fromkeys(variants, question.tokens)
    for served in variants:
        if served.entry.problem and not served.entry.resolved:
            search.ruled_out[served] = served.entry.problem
    choice = Choice()
    while choice.unit is None and (ticket := await search.ticket(fetch=False)):
        choice = fleet.scheduler.explain(ticket, time.monotonic())
        search.ruled_out |= {fleet.owner(unit): why for unit, why in choice.refused.items()}

    answer = Explanation(model=variants[0].entry.model)
    winner = fleet.owner(choice.unit) if choice.unit else search.unfetched
    if winner:
        answer.variant, answer.action = winner.entry.name, "wait" if choice.unit else "fetch"
        answer.engine = choice.unit.shape.engine if choice.unit else winner.entry.config.engine
    if place := choice.instance or choice.plan:
        answer.devices, answer.context = list(place.devices), place.context
        answer.memory = place.claims
    if choice.instance and has_slot(choice.instance):
        answer.action = "use"
    elif choice.plan:
        answer.action = "wait" if choice.plan.blocked else "load"
        answer.evicts = [reports.instance(gateway, victim) for victim in choice.plan.victims]
    answer.others = {
        served.entry.name: _why_not(served, search, choice)
        for served in variants
        if served is not winner
    }
    return answer


def _why_not(served: Served, search: Search, choice: Choice) -> str:
    if served in search.ruled_out:
        return str(search.ruled_out[served])
    if served.unit in choice.busy:
        return "The room that it needs is in use."
    if served.cooling and (left := served.cooling.until - time.monotonic()) > 0:
        return f"It is cooling down for {left:.0f} s more, after: {served.cooling.error}"
    if served.entry.resolved is None:
        return "It has not been fetched, and an earlier variant will do."
    return "An earlier variant will do."
