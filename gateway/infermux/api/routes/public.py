"""The routes that describe the gateway, for clients and monitors."""

import asyncio
from typing import Any

from litestar import Controller, Response, get
from litestar.params import FromPath
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from infermux.api.http.exchange import recording
from infermux.api.routes.dependencies import CallerDep, GatewayDep, HttpRequest
from infermux.api.routes.listing import ModelCard, ModelList, model_card
from infermux.api.routes.openapi import openapi_document
from infermux.core.record import Record


class Status(Struct, omit_defaults=True):
    status: str
    # Preloads that failed, by model, with the error code of each.
    failed: dict[str, str] = {}


class PublicController(Controller):
    @get("/v1/models")
    async def models(self, gateway: GatewayDep, caller: CallerDep) -> ModelList:
        """List the models. Nothing is downloaded or loaded."""
        routes = gateway.catalog.routes(caller)
        cards = await asyncio.gather(*(model_card(gateway, route) for route in routes))
        ends = (cards[0].id, cards[-1].id) if cards else (None, None)
        return ModelList(cards, *ends)

    @get("/v1/models/{name:path}")
    async def model(self, gateway: GatewayDep, caller: CallerDep, name: FromPath[str]) -> ModelCard:
        """Describe one model, by any of its names."""
        route = gateway.catalog.route(name.removeprefix("/"), caller)
        return await model_card(gateway, route)

    @get("/v1/audio/voices", reply=dict[str, Any])
    async def voices(self, request: HttpRequest, gateway: GatewayDep, caller: CallerDep) -> Any:
        """List the voices of the model that `?model=` names, or of the only one that speaks."""
        with recording(gateway, record := Record(api="voices", caller=caller)):
            return await gateway.voices(request.query_params.get("model", ""), record)

    @get("/health")
    async def health(self) -> Status:
        """Say that the process is alive."""
        return Status("ok")

    @get("/ready")
    async def ready(self, gateway: GatewayDep, caller: CallerDep) -> Response[Status]:
        """Answer 503 until every preload has finished or failed."""
        if not gateway.upkeep.settled.is_set():
            return Response(Status("loading"), status_code=503)
        failed = {
            name: error.code
            for name, error in gateway.upkeep.preload_errors.items()
            if name in gateway.catalog.models
            and caller.may_use(name)
            and not any(map(gateway.fleet.instances_of, gateway.catalog.models[name]))
        }
        return Response(Status("ready", failed))

    @get("/metrics")
    async def metrics(self, gateway: GatewayDep, caller: CallerDep) -> Response[bytes]:
        """Prometheus metrics."""
        text = gateway.metrics.render(caller)
        return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    @get(["/schema", "/schema/openapi.json"])
    async def schema(self, request: HttpRequest) -> dict[str, Any]:
        """This document."""
        return openapi_document(request.app)
