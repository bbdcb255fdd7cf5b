"""The routes that plugins register: endpoints, which use a model, and stored resources."""

import inspect
from collections.abc import Iterator
from typing import Any

from litestar import post, route
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from infermux.api.http.exchange import Exchange
from infermux.api.http.keys import caller_of
from infermux.api.routes.dependencies import CallerDep, HttpRequest
from infermux.core.dialect import Resource
from infermux.registry import Plugins


def plugin_routes(plugins: Plugins) -> Iterator[HTTPRouteHandler]:
    for endpoint in plugins.endpoints.values():
        opt = {"endpoint": endpoint, "reply": endpoint.reply, "stream_type": endpoint.stream_type}
        opt["form" if endpoint.form else "body"] = endpoint.body
        yield post(endpoint.path, summary=endpoint.summary, opt=opt)(infer)
    for dialect in plugins.dialects.values():
        for resource in dialect.resources:
            yield route(
                resource.path.replace("{id}", "{id:str}"),
                http_method=resource.method,
                status_code=200,
                summary=resource.summary,
                opt={"resource": resource, "reply": dict[str, Any]},
            )(answer_resource)


async def infer() -> ASGIApp:
    # A handler with no parameters spares Litestar parsing any, which is 2% of a small request.
    return _exchange


async def _exchange(scope: Scope, receive: Receive, send: Send) -> None:
    state, endpoint = scope["app"].state, scope["route_handler"].opt["endpoint"]
    await Exchange(state.gateway, endpoint, state.bodies, caller_of(scope))(scope, receive, send)


async def answer_resource(request: HttpRequest, caller: CallerDep) -> Any:
    resource: Resource = request.route_handler.opt["resource"]
    answer = resource.answer(request.path_params["id"], dict(request.query_params.items()), caller)
    return await answer if inspect.isawaitable(answer) else answer
