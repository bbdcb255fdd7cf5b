"""What a route handler can ask Litestar for, by the name of a parameter."""

from typing import Any, TypeVar

from litestar import Request
from litestar.datastructures import State
from litestar.di import NamedDependency, Provide
from litestar.types import Scope

from infermux.api.http.body import read_json
from infermux.api.http.keys import caller_of
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import parse_body
from infermux.core.record import Caller

T = TypeVar("T")
HttpRequest = Request[None, None, State]
GatewayDep = NamedDependency[Gateway]
CallerDep = NamedDependency[Caller]
Payload = NamedDependency[T]


async def _gateway(state: State) -> Any:
    return state.gateway


async def _caller(scope: Scope) -> Caller:
    return caller_of(scope)


async def _payload(request: HttpRequest, gateway: GatewayDep) -> Any:
    """Parse the JSON body as the parameter's type. Litestar's `data` would ignore `[limits]`."""
    kind = request.route_handler.parsed_fn_signature.parameters["payload"].annotation
    return parse_body(await read_json(request.scope, request.receive, gateway.config.limits), kind)


DEPENDENCIES = {
    "gateway": Provide(_gateway),
    "caller": Provide(_caller),
    "payload": Provide(_payload),
}
