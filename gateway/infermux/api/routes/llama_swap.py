"""The routes of llama-swap that its users' scripts call. They need what /admin needs."""

import math
from collections.abc import Iterable

from litestar import Request, Response, get, post
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from msgspec import Struct

from infermux.api.http.keys import caller_of
from infermux.api.http.sites import check_site
from infermux.catalog.entry import CatalogEntry
from infermux.control_plane.gateway import Gateway

_STATES = {"loading": "starting", "ready": "ready", "stopping": "stopping"}


class RunningModel(Struct):
    model: str
    state: str
    # Its idle timeout in seconds, or 0 if it has none.
    ttl: int


class RunningModels(Struct):
    running: list[RunningModel]


def llama_swap_routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    async def unloaded(entries: Iterable[CatalogEntry]) -> None:
        await gateway.fleet.scheduler_loop.unload(
            filter(None, map(gateway.fleet.scheduled, entries))
        )

    @get("/running", reply=RunningModels)
    async def running() -> RunningModels:
        """List the models that are loaded or loading, as llama-swap does."""
        found = {}
        for instance in gateway.fleet.scheduler.instances:
            if state := _STATES.get(instance.state):
                model, policy = (
                    gateway.fleet.entry_of(instance.variant).model,
                    instance.variant.policy,
                )
                stays = policy.pinned or math.isinf(policy.idle_timeout)
                found[model] = RunningModel(model, state, 0 if stays else int(policy.idle_timeout))
        return RunningModels(list(found.values()))

    @get("/unload")
    async def unload(request: Request[None, None, State]) -> Response[str]:
        """Unload every model once its requests have finished, as llama-swap does."""
        # Any web page can cause a GET, by an image.
        check_site(request.scope, gateway.config.server, caller_of(request.scope))
        await unloaded(gateway.catalog.entries())
        return Response("OK", media_type="text/plain")

    @post("/api/models/unload", status_code=200, reply=dict[str, str])
    async def unload_all() -> dict[str, str]:
        """Unload every model, by llama-swap's newer route."""
        await unloaded(gateway.catalog.entries())
        return {"msg": "ok"}

    @post("/api/models/unload/{model:path}", status_code=200)
    async def unload_one(model: FromPath[str]) -> Response[str]:
        """Unload one model, as llama-swap does."""
        await unloaded(gateway.catalog.select(model.removeprefix("/")))
        return Response("OK", media_type="text/plain")

    return [running, unload, unload_all, unload_one]
