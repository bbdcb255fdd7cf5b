"""The routes that describe the gateway, for clients and monitors."""

import asyncio
from typing import Any

from litestar import Request, Response, get
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from infermux.api.http.keys import caller_of
from infermux.api.routes.listing import ModelCard, ModelList, model_card
from infermux.api.routes.openapi import openapi_document
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError
from infermux.core.record import Record


class Status(Struct, omit_defaults=True):
    status: str
    # Preloads that failed, by model, with the error code of each.
    failed: dict[str, str] = {}


def public_routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    @get("/v1/models", reply=ModelList)
    async def models(request: Request[None, None, State]) -> ModelList:
        """List the models. Nothing is downloaded or loaded."""
        routes = gateway.catalog.routes(caller_of(request.scope))
        cards = await asyncio.gather(*(model_card(gateway, route) for route in routes))
        ends = (cards[0].id, cards[-1].id) if cards else (None, None)
        return ModelList(cards, *ends)

    @get("/v1/models/{name:path}", reply=ModelCard)
    async def model(request: Request[None, None, State], name: FromPath[str]) -> ModelCard:
        """Describe one model, by any of its names."""
        route = gateway.catalog.route(name.removeprefix("/"), caller_of(request.scope))
        return await model_card(gateway, route)

    @get("/v1/audio/voices", reply=dict[str, Any])
    async def voices(request: Request[None, None, State]) -> Any:
        """List the voices of the model that `?model=` names, or of the only one that speaks."""
        record = Record(api="voices", caller=caller_of(request.scope))
        try:
            return await gateway.voices(request.query_params.get("model", ""), record)
        except InfermuxError as error:
            record.failed(error)
            raise
        finally:
            gateway.ended(record)

    @get("/health", reply=Status)
    async def health() -> Status:
        """Say that the process is alive."""
        return Status("ok")

    @get("/ready", reply=Status)
    async def ready(request: Request[None, None, State]) -> Response[Status]:
        """Answer 503 until every preload has finished or failed."""
        if not gateway.upkeep.settled.is_set():
            return Response(Status("loading"), status_code=503)
        failed = {
            name: error.code
            for name, error in gateway.upkeep.preload_errors.items()
            if name in gateway.catalog.models
            and caller_of(request.scope).may_use(name)
            and not any(map(gateway.fleet.instances_of, gateway.catalog.models[name]))
        }
        return Response(Status("ready", failed))

    @get("/metrics")
    async def metrics(request: Request[None, None, State]) -> Response[bytes]:
        """Prometheus metrics."""
        text = gateway.metrics.render(caller_of(request.scope))
        return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    @get(["/schema", "/schema/openapi.json"], reply=dict[str, Any])
    async def schema(request: Request[None, None, State]) -> dict[str, Any]:
        """This document."""
        return openapi_document(request.app)

    return [models, model, voices, health, ready, metrics, schema]
