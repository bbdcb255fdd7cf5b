"""The routes of llama-swap that its users' scripts call. They need an admin, as /admin does."""

import math

from litestar import Controller, get, post
from litestar.params import FromPath
from msgspec import Struct

from infermux.api.http.sites import check_site
from infermux.api.routes.dependencies import CallerDep, GatewayDep, HttpRequest

_STATES = {"loading": "starting", "ready": "ready", "stopping": "stopping"}


class RunningModel(Struct):
    model: str
    state: str
    # The model's idle timeout in seconds, or 0 if it has none.
    ttl: int


class RunningModels(Struct):
    running: list[RunningModel]


class LlamaSwapController(Controller):
    @get("/running")
    async def running(self, gateway: GatewayDep) -> RunningModels:
        """List the models that are loaded or loading, as llama-swap does."""
        found = {}
        for instance in gateway.fleet.model_instances():
            if state := _STATES.get(instance.state):
                model = gateway.fleet.entry_of(instance.variant).model
                policy = instance.variant.policy
                stays = policy.pinned or math.isinf(policy.idle_timeout)
                found[model] = RunningModel(model, state, 0 if stays else int(policy.idle_timeout))
        return RunningModels(list(found.values()))

    @get("/unload")
    async def unload(self, request: HttpRequest, gateway: GatewayDep, caller: CallerDep) -> str:
        """Unload every model once its requests have finished, as llama-swap does."""
        # Any web page can send a GET, with an <img> tag.
        check_site(request.scope, gateway.config.server, caller)
        await gateway.upkeep.unload(gateway.catalog.entries())
        return "OK"

    @post("/api/models/unload", status_code=200)
    async def unload_all(self, gateway: GatewayDep) -> dict[str, str]:
        """Unload every model, by llama-swap's newer route."""
        await gateway.upkeep.unload(gateway.catalog.entries())
        return {"msg": "ok"}

    @post("/api/models/unload/{model:path}", status_code=200)
    async def unload_one(self, gateway: GatewayDep, model: FromPath[str]) -> str:
        """Unload one model, as llama-swap does."""
        await gateway.upkeep.unload(gateway.catalog.select(model.removeprefix("/")))
        return "OK"
