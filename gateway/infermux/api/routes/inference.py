"""The routes that use a model. Plugins register each, and an `Exchange` does the rest."""

import inspect
from typing import Any

from litestar import Request, post
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse

from infermux.api.http.body import BodyBudget
from infermux.api.http.exchange import Exchange
from infermux.api.http.keys import caller_of
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import Endpoint, Resource


def inference_routes(gateway: Gateway, bodies: BodyBudget) -> list[HTTPRouteHandler]:
    def route(endpoint: Endpoint) -> HTTPRouteHandler:
        async def handle() -> ASGIResponse:
            return Exchange(gateway, endpoint, bodies)

        handle.__doc__ = endpoint.summary
        described = {"form" if endpoint.form else "body": endpoint.body, "reply": endpoint.reply}
        return post(endpoint.path, opt=described, stream_type=endpoint.stream_type)(handle)

    stored = (one for dialect in gateway.plugins.dialects.values() for one in dialect.resources)
    return [*map(route, gateway.plugins.endpoints.values()), *map(_resource_route, stored)]


def _resource_route(resource: Resource) -> HTTPRouteHandler:
    async def handle(request: Request[None, None, State]) -> Any:
        query = dict(request.query_params.items())
        answer = resource.answer(request.path_params["id"], query, caller_of(request.scope))
        return await answer if inspect.isawaitable(answer) else answer

    handle.__doc__, path = resource.summary, resource.path.replace("{id}", "{id:str}")
    options: Any = {"http_method": resource.method, "status_code": 200, "reply": dict[str, Any]}
    return HTTPRouteHandler(path, **options)(handle)
