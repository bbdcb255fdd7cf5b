"""Cancelling a request, or a model's download and load, for an admin."""

import asyncio
from collections.abc import Sequence

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import Cancelled, NotStored, quote

# Enough event loop iterations for a cancelled request and its choices to leave the queue.
_LEAVE_QUEUE_ITERATIONS = 20


def cancel_request(gateway: Gateway, request_id: str) -> None:
    if not (interrupt := gateway.activity.interrupts.get(request_id)):
        cause = f"No request with the id {quote(request_id)} can be cancelled."
        raise NotStored(cause, "It may have ended. /admin/running lists the rest.")
    interrupt(Cancelled.by_admin())


async def cancel_load(gateway: Gateway, entries: Sequence[CatalogEntry]) -> None:
    """Cancel a download or a load, and the requests waiting for it, which would restart it."""
    fleet = gateway.fleet
    loading = [i for entry in entries for i in fleet.instances_of(entry) if i.state == "loading"]
    if not (loading or any(entry.fetching or entry.successor for entry in entries)):
        return
    if not any(map(fleet.model_of, gateway.catalog.models.get(entries[0].model, entries))):
        routes = gateway.catalog.names.routes.values()
        names = {route.name for route in routes if route.model == entries[0].model}
        for request_id, interrupt in gateway.activity.interrupts.items():
            record = gateway.activity.live.get(request_id)
            if record and record.model in names and record.phase in ("download", "queue"):
                interrupt(Cancelled.by_admin())
    for interrupt, wanted in gateway.upkeep.loads.items():
        if not set(wanted).isdisjoint(entries):
            interrupt(Cancelled.by_admin())
    for entry in entries:
        entry.cancel_fetch()
    for _ in range(_LEAVE_QUEUE_ITERATIONS):
        await asyncio.sleep(0)
    for instance in loading:
        fleet.scheduler_loop.abort_load(instance)
