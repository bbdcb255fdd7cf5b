"""The Litestar app."""

from litestar import Litestar, Response
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.types import Message, Scope

from infermux.api.http.access import Access
from infermux.api.http.body import BodyBudget
from infermux.api.http.errors import error_reply, internal_error, no_route
from infermux.api.http.keys import caller_of
from infermux.api.routes.admin import AdminController
from infermux.api.routes.dependencies import DEPENDENCIES, HttpRequest
from infermux.api.routes.inference import plugin_routes
from infermux.api.routes.llama_swap import LlamaSwapController
from infermux.api.routes.ollama.changes import OllamaChangesController
from infermux.api.routes.ollama.listings import OllamaListingsController
from infermux.api.routes.ollama.web_search import OllamaSearchController
from infermux.api.routes.pool import lend_devices, offer_devices
from infermux.api.routes.public import PublicController
from infermux.api.routes.responses_socket import responses_socket
from infermux.api.routes.upstream import upstream
from infermux.config.schema import Config
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, InvalidRequest, MethodNotAllowed, quote
from infermux.core.record import new_request_id
from infermux.dashboard import DashboardController
from infermux.registry import Plugins


def create_app(config: Config, plugins: Plugins) -> Litestar:
    gateway, bodies = Gateway(config, plugins), BodyBudget()
    app = Litestar(
        [
            *plugin_routes(plugins),
            PublicController,
            AdminController,
            OllamaListingsController,
            OllamaChangesController,
            OllamaSearchController,
            LlamaSwapController,
            DashboardController,
            responses_socket,
            upstream,
            offer_devices,
            lend_devices,
        ],
        lifespan=[lambda _: gateway.running()],
        state=State({"gateway": gateway, "bodies": bodies}),
        dependencies=DEPENDENCIES,
        exception_handlers={Exception: _render_error},
        before_send=[_add_request_id],
        openapi_config=None,
        logging_config=None,
    )
    # Litestar runs `middleware` only once a route has matched. Access must also refuse unknown
    # paths without a key, answer CORS preflights, and correct misspelt paths before routing.
    app.asgi_handler = Access(app.asgi_handler, gateway, bodies)
    return app


async def _add_request_id(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        headers = list(message["headers"])
        if not (given := next((value for name, value in headers if name == b"x-request-id"), b"")):
            headers.append((b"x-request-id", given := new_request_id().encode()))
        # Anthropic's clients read `request-id`.
        message["headers"] = [*headers, (b"request-id", given)]


def _render_error(request: HttpRequest, raised: Exception) -> Response[bytes]:
    path = request.scope["path"]
    error = caller_of(request.scope).told(_to_infermux_error(raised, request.method, path))
    headers, body = error_reply(error, request.app.state.gateway.plugins.dialect_at(path))
    return Response(body, status_code=error.status, headers=headers)


def _to_infermux_error(raised: Exception, method: str, path: str) -> InfermuxError:
    if isinstance(raised, InfermuxError):
        return raised
    if isinstance(raised, HTTPException) and raised.status_code < 500:
        if raised.status_code == 404:
            return no_route(path)
        if raised.status_code == 405:
            return MethodNotAllowed(f"{quote(path)} does not take {method}.", "See /schema.")
        return InvalidRequest(f"The request is not valid: {quote(raised.detail)}.", "See /schema.")
    return internal_error(raised)
