"""An admin's ending of a request, or of a model's download and load."""

import asyncio
from collections.abc import Sequence

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import Cancelled, NotStored, quote

# The turns of the event loop in which a cancelled request leaves the queue, with all its choices.
_LEAVING_STEPS = 20
_WAITS = ("download", "conversion", "load", "queue")


def cancel_request(gateway: Gateway, request_id: str) -> None:
    record = gateway.activity.live.get(request_id)
    if not (record and record.cancel):
        cause = f"No request with the id {quote(request_id)} can be cancelled."
        raise NotStored(cause, "It may have ended. /admin/running lists the rest.")
    record.cancel()


async def cancel_load(gateway: Gateway, entries: Sequence[CatalogEntry]) -> None:
    """With it go all who are waiting for the model, or they would only start it again."""
    fleet = gateway.fleet
    loading = [i for entry in entries for i in fleet.instances_of(entry) if i.state == "loading"]
    if not (loading or any(entry.fetching for entry in entries)):
        return
    if not any(map(fleet.model_of, gateway.catalog.models.get(entries[0].model, entries))):
        routes = gateway.catalog.names.routes.values()
        names = {route.name for route in routes if route.model == entries[0].model}
        for record in list(gateway.activity.live.values()):
            if record.model in names and record.phase in _WAITS and record.cancel:
                record.cancel()
    for interrupt, wanted in gateway.upkeep.loads.items():
        if not set(wanted).isdisjoint(entries):
            interrupt(Cancelled.by_admin())
    for entry in entries:
        entry.resolver.progress.cancelled = entry.fetching
    for _ in range(_LEAVING_STEPS):
        await asyncio.sleep(0)
    for instance in loading:
        fleet.scheduler_loop.abort_load(instance)
