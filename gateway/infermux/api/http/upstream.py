"""/upstream/{model}/{path}: any request, passed to a model's own server under a lease."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any
from urllib.parse import unquote

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from infermux.api.http.body import BodyBudget, Disconnected, read_bytes
from infermux.api.http.errors import error_reply, reply
from infermux.api.http.exchange import note_headers
from infermux.api.http.keys import caller_of, require_admin
from infermux.api.http.sites import UPSTREAM_HOST, check_site, host_name
from infermux.catalog.names import Route
from infermux.control_plane.gateway import LONGEST_NAME, Gateway
from infermux.core.errors import Cancelled, InfermuxError, ModelNotFound
from infermux.core.interrupts import Interrupt, interruptible
from infermux.core.record import Record

PREFIX = "/upstream/"
# A hub id has a slash, and an Ollama name may have two.
_MOST_SEGMENTS = 8
# The page gets no origin, and so cannot read what the dashboard stores, or call the gateway.
_SANDBOX = [
    (b"content-security-policy", b"sandbox allow-scripts allow-forms allow-downloads"),
    (b"x-content-type-options", b"nosniff"),
]


class Upstreams:
    """Serves these paths itself, since Litestar's router would tidy them."""

    def __init__(self, app: ASGIApp, gateway: Gateway, bodies: BodyBudget) -> None:
        self._app, self._gateway, self._bodies = app, gateway, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["raw_path"].startswith(PREFIX.encode()):
            await self._app(scope, receive, send)
            return
        record, begun = Record(api="upstream", caller=caller_of(scope)), False

        async def sending(message: Any) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            with self._bodies.charging(
                receive, record.caller, self._gateway.config.limits
            ) as charged:
                await self._relay(scope, charged, sending, record)
        except Disconnected:
            record.outcome = "cancelled"
        except InfermuxError as error:
            record.failed(error)
            if begun and scope["type"] == ScopeType.WEBSOCKET:
                # The socket's limits close it, with this as the reason.
                raise record.caller.told(error, record.id) from None
            # Otherwise the connection is cut, which is how the client learns of it.
            if not begun:
                headers, body = error_reply(record.caller.told(error, record.id))
                await reply(scope, send, error.status, headers | {"x-request-id": record.id}, body)
        finally:
            self._gateway.ended(record)

    async def _relay(self, scope: Scope, receive: Receive, send: Send, record: Record) -> None:
        # aiohttp is slow to import, and an idle gateway has no use for it.
        from infermux.api.http.relay import Relay

        gateway, config = self._gateway, self._gateway.config
        route, root, path = self._split(scope["raw_path"].decode("latin-1"), record)
        check_site(scope, config.server, record.caller)
        if not config.models[route.model].open_upstream:
            require_admin(scope, config.server, "Unless the model has `open_upstream`, /upstream")
        if scope.get("method") in ("GET", "HEAD") and scope["raw_path"].decode("latin-1") == root:
            # Without the slash, a page's relative links would miss the model's name.
            query = scope["query_string"].decode("latin-1")
            await reply(scope, send, 307, {"location": f"{root}/{'?' * bool(query)}{query}"}, b"")
            return
        note_headers(scope, record)
        own = [] if host_name(scope) == UPSTREAM_HOST else _SANDBOX
        relay = Relay(scope, root, path, [*own, (b"x-request-id", record.id.encode())])
        is_socket = scope["type"] == ScopeType.WEBSOCKET
        body = b"" if is_socket else await read_bytes(scope, receive, config.limits)
        async with contextlib.AsyncExitStack() as stack:
            leasing = stack.enter_async_context(gateway.server_of(route.name, record))
            address = await _unless_left(leasing, receive, record)
            if is_socket:
                async with _cancellable(record):
                    await relay.websocket(address, record, receive, send, config.limits.body)
            else:
                await _unless_left(relay.http(address, record, body, send), receive, record)

    def _split(self, path: str, record: Record) -> tuple[Route, str, str]:
        """The model with the longest name that fits, the path to its root, and the rest."""
        catalog, segments = self._gateway.catalog, path.removeprefix(PREFIX).split("/")
        for count in range(min(len(segments), _MOST_SEGMENTS), 0, -1):
            name = unquote(written := "/".join(segments[:count])) or "/"
            with contextlib.suppress(ModelNotFound):
                catalog.names.find(name, wildcards=False)
                break
        record.asked = name[:LONGEST_NAME]
        route = catalog.route(name, record.caller)
        return route, PREFIX + written, "/" + "/".join(segments[count:])


async def _unless_left(work: Coroutine[Any, Any, Any], receive: Receive, record: Record) -> Any:
    async def watch() -> None:
        while not (await receive())["type"].endswith(".disconnect"):
            pass
        interrupt(Disconnected())

    async with _cancellable(record) as interrupt:
        watching = asyncio.create_task(watch())
        try:
            return await work
        finally:
            watching.cancel()


@contextlib.asynccontextmanager
async def _cancellable(record: Record) -> AsyncIterator[Interrupt]:
    """Lets an admin cancel the block."""
    async with interruptible() as interrupt:
        record.cancel = lambda: interrupt(Cancelled.by_admin())
        try:
            yield interrupt
        finally:
            record.cancel = None
