"""/upstream/{model}/{path}: any request, passed to a model's own server under a lease."""

import contextlib
from typing import Any
from urllib.parse import unquote

from litestar import asgi
from litestar.enums import ScopeType
from litestar.types import Receive, Scope, Send

from infermux.api.http.body import read_bytes
from infermux.api.http.errors import error_reply, no_route, reply
from infermux.api.http.exchange import cancellable, note_headers, recording
from infermux.api.http.keys import caller_of, require_admin
from infermux.api.http.sites import UPSTREAM_HOST, check_site, host_name
from infermux.api.http.socket_limits import close_socket
from infermux.catalog.catalog import Catalog
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, ModelNotFound
from infermux.core.record import Record

_PREFIX = "/upstream/"
# A hub id has a slash, and an Ollama name may have two.
_MAX_NAME_SEGMENTS = 8
# The page gets no origin, and so cannot read what the dashboard stores, or call the gateway.
_SANDBOX_HEADERS = [
    (b"content-security-policy", b"sandbox allow-scripts allow-forms allow-downloads"),
    (b"x-content-type-options", b"nosniff"),
]


@asgi("/upstream", is_mount=True, copy_scope=False)
async def upstream(scope: Scope, receive: Receive, send: Send) -> None:
    # The router tidies `path`, but the server must get it as the client wrote it.
    raw_path = scope["raw_path"].decode("latin-1")
    if not raw_path.startswith(_PREFIX):
        raise no_route(unquote(raw_path))
    state = scope["litestar_app"].state
    gateway: Gateway = state.gateway
    record, has_begun = Record(api="upstream", caller=caller_of(scope)), False

    async def noting_send(message: Any) -> None:
        nonlocal has_begun
        has_begun = True
        await send(message)

    try:
        with (
            recording(gateway, record),
            state.bodies.charging(receive, record.caller, gateway.config.limits) as charged,
        ):
            await _relay(gateway, record, scope, charged, noting_send)
    except InfermuxError as raised:
        # An HTTP reply that has begun is left unfinished, which cuts the connection.
        error = record.caller.told(raised, record.id)
        if not has_begun:
            headers, body = error_reply(error)
            await reply(scope, send, error.status, headers | {"x-request-id": record.id}, body)
        elif scope["type"] == ScopeType.WEBSOCKET:
            await close_socket(send, error)


async def _relay(
    gateway: Gateway, record: Record, scope: Scope, receive: Receive, send: Send
) -> None:
    # aiohttp is slow to import, and an idle gateway has no use for it.
    from infermux.api.http.relay import Relay

    config, raw_path = gateway.config, scope["raw_path"].decode("latin-1")
    name, root, path = _split_path(gateway.catalog, raw_path)
    record.asked_for(name)
    route = gateway.catalog.route(name, record.caller)
    check_site(scope, config.server, record.caller)
    if not config.models[route.model].open_upstream:
        what = "Unless the model has `open_upstream`, /upstream"
        require_admin(record.caller, config.server, what)
    if scope.get("method") in ("GET", "HEAD") and raw_path == root:
        # Without the slash, a page's relative links would miss the model's name.
        query = scope["query_string"].decode("latin-1")
        await reply(scope, send, 307, {"location": f"{root}/{'?' * bool(query)}{query}"}, b"")
        return
    note_headers(scope, record)
    sandbox = [] if host_name(scope) == UPSTREAM_HOST else _SANDBOX_HEADERS
    relay = Relay(scope, root, path, [*sandbox, (b"x-request-id", record.id.encode())])
    is_socket = scope["type"] == ScopeType.WEBSOCKET
    body = b"" if is_socket else await read_bytes(scope, receive, config.limits)
    async with contextlib.AsyncExitStack() as lease:
        with cancellable(gateway, record, receive):
            address = await lease.enter_async_context(gateway.server_of(route.name, record))
        # A socket's relay reads `receive` itself, and so sees the client leave.
        with cancellable(gateway, record, None if is_socket else receive):
            if is_socket:
                await relay.websocket(address, record, receive, send, config.limits.body)
            else:
                await relay.http(address, record, body, send)


def _split_path(catalog: Catalog, path: str) -> tuple[str, str, str]:
    """Return the longest model name in the path, the path up to its end, and the rest."""
    segments = path.removeprefix(_PREFIX).split("/")
    for count in range(min(len(segments), _MAX_NAME_SEGMENTS), 0, -1):
        name = unquote(written := "/".join(segments[:count])) or "/"
        with contextlib.suppress(ModelNotFound):
            catalog.names.find(name, wildcards=False)
            break
    return name, _PREFIX + written, "/" + "/".join(segments[count:])
