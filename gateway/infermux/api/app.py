"""The Litestar app."""

from typing import Any

import structlog
from litestar import Litestar, Request, Response
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.types import Message, Scope

from infermux.api.http.access import Access
from infermux.api.http.body import BodyBudget
from infermux.api.http.errors import error_reply
from infermux.api.http.keys import caller_of
from infermux.api.http.responses_socket import ResponsesSockets
from infermux.api.http.upstream import Upstreams
from infermux.api.routes.admin import admin_routes
from infermux.api.routes.inference import inference_routes
from infermux.api.routes.llama_swap import llama_swap_routes
from infermux.api.routes.ollama.changes import ollama_changes
from infermux.api.routes.ollama.listings import ollama_routes
from infermux.api.routes.public import public_routes
from infermux.config.schema import Config
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import (
    InfermuxError,
    InvalidRequest,
    MethodNotAllowed,
    RouteNotFound,
    quote,
)
from infermux.core.record import new_request_id
from infermux.dashboard import dashboard_routes
from infermux.registry import Plugins

log = structlog.get_logger()


def create_app(config: Config, plugins: Plugins) -> Litestar:
    gateway, bodies = Gateway(config, plugins), BodyBudget()
    app = Litestar(
        [
            *inference_routes(gateway, bodies),
            *ollama_routes(gateway),
            *ollama_changes(gateway),
            *llama_swap_routes(gateway),
            *public_routes(gateway),
            admin_routes(gateway),
            *dashboard_routes(),
        ],
        lifespan=[lambda _: gateway.running()],
        state=State({"gateway": gateway}),
        exception_handlers={Exception: _render_error},
        before_send=[_add_request_id],
        openapi_config=None,
        logging_config=None,
    )
    sockets = ResponsesSockets(app.asgi_handler, app, gateway)
    # Litestar's own middleware would not see a request that matches no route.
    app.asgi_handler = Access(Upstreams(sockets, gateway, bodies), gateway, bodies)
    return app


async def _add_request_id(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        headers = list(message["headers"])
        if not (given := next((value for name, value in headers if name == b"x-request-id"), b"")):
            headers.append((b"x-request-id", given := new_request_id().encode()))
        # Anthropic's clients read this one.
        message["headers"] = [*headers, (b"request-id", given)]


def _render_error(request: Request[Any, Any, State], raised: Exception) -> Response[bytes]:
    path = request.scope["path"]
    error = caller_of(request.scope).told(_as_ours(raised, request.method, path))
    headers, body = error_reply(error, request.app.state.gateway.plugins.dialect_at(path))
    return Response(body, status_code=error.status, headers=headers)


def _as_ours(raised: Exception, method: str, path: str) -> InfermuxError:
    if isinstance(raised, InfermuxError):
        return raised
    if isinstance(raised, HTTPException) and raised.status_code < 500:
        if raised.status_code == 404:
            return RouteNotFound(
                f"There is no route {quote(path)}.",
                "A base_url ends in /v1, and /schema lists the routes.",
            )
        if raised.status_code == 405:
            return MethodNotAllowed(f"{quote(path)} does not take {method}.", "See /schema.")
        return InvalidRequest(f"The request is not valid: {quote(raised.detail)}.", "See /schema.")
    log.error("request failed", exc_info=raised)
    return InfermuxError("The gateway failed.", "Its log has the details.")
