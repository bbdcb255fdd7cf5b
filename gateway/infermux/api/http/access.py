"""Access control: keys, CORS, rates and shares of connections, for every path of the app."""

from functools import partial
from types import MappingProxyType

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from infermux.api.http import keys, sites
from infermux.api.http.body import BodyBudget, header
from infermux.api.http.errors import error_reply, reply
from infermux.api.http.socket_limits import SocketLimits
from infermux.api.http.throttling import KeyGuesses, RequestRates, too_many_guesses
from infermux.config.schema import Key, Server
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import Forbidden, InfermuxError, QueueFull
from infermux.core.record import Caller, Record
from infermux.core.shares import KeyShares
from infermux.system.descriptors import connection_limit

_OPEN_PATHS = ("/", "/health", "/ready", "/ui")
# These change the config or unload for everyone, so they need an admin, as /admin does.
_ADMIN_PATHS = ("/api/pull", "/api/create", "/api/copy", "/api/delete", "/running", "/unload")


def charge_rate(scope: Scope, requests: int) -> None:
    """Count one HTTP request as several against its key's rate. One has been charged already."""
    if requests > 1 and (spend := scope["state"].get("spend")):
        spend(requests, paid=1)


class Access:
    def __init__(self, app: ASGIApp, gateway: Gateway, bodies: BodyBudget) -> None:
        self._app, self._gateway, self._bodies = app, gateway, bodies
        self._misspellings = _misspellings([*gateway.plugins.endpoints, "/v1/models"])
        self._rates, self._guesses = RequestRates(), KeyGuesses()
        # Each request in progress holds a connection.
        self._connections = KeyShares()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Normalise the path as the router will.
        path = "/" + "/".join(filter(None, scope["path"].strip().split("/")))
        if meant := self._misspellings.get(path):
            scope["path"] = path = meant
        origin = header(scope, b"origin")
        if origin and not _needs_admin(path) and sites.origin_allowed(origin, self._server):
            send = sites.with_cors(send, origin, scope)
            if scope.get("method") == "OPTIONS":
                await reply(scope, send, 204, {}, b"")
                return
        scope["state"]["caller"] = Caller()
        try:
            caller = await self._admit(scope, path)
        except InfermuxError as error:
            await self._refuse(scope, send, path, error)
            return
        self._connections.add(caller, 1)
        try:
            if not _is_open(path) and (refusal := self._share_error(caller)):
                await self._refuse(scope, send, path, refusal)
            elif scope["type"] == ScopeType.WEBSOCKET:
                await SocketLimits(self._gateway, self._bodies, scope).run(self._app, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._connections.add(caller, -1)

    @property
    def _server(self) -> Server:
        return self._gateway.config.server

    async def _admit(self, scope: Scope, path: str) -> Caller:
        """Identify the caller, and raise unless they may make this request now."""
        upstream = path.startswith("/upstream/")
        if not upstream and sites.is_upstream_host(scope):
            raise Forbidden(f"{sites.UPSTREAM_HOST} serves only /upstream.", "Use localhost.")
        # Of the open routes, only /ready says more to a caller with a key.
        key = await self._identify(scope) if path == "/ready" or not _is_open(path) else None
        caller = keys.caller_of(scope)
        if _needs_admin(path):
            what = "/admin" if path.startswith("/admin") else path
            keys.require_admin(caller, self._server, what)
        if path.startswith("/pool") and not caller.may_borrow:
            cause = "Only a key that has `lend_devices` may borrow this gateway's devices."
            raise Forbidden(
                cause, "Give the borrower's key `lend_devices = true`, if you trust it."
            )
        if not (key or _is_open(path)):
            keys.check_keyless(scope, path, self._server)
        is_post = scope.get("method") == "POST"
        counts = upstream or path == "/v1/audio/voices"
        counts |= is_post and not _needs_admin(path) and path != "/api/show"
        if key and key.requests_per_minute and counts:
            scope["state"]["spend"] = partial(self._rates.spend, key.key, key.requests_per_minute)
            scope["state"]["spend"]()
        return caller

    async def _identify(self, scope: Scope) -> Key | None:
        server = self._server
        given = keys.given_keys(scope) if server.api_keys or server.admin_keys else []
        host = scope["client"][0] if scope["client"] else ""
        has_waited = bool(given) and await self._guesses.wait_for_turn(host, given)
        key = keys.key_of(given, self._server)
        caller = scope["state"]["caller"] = keys.caller_with(key, scope, self._server)
        if given:
            self._guesses.note(host, given, caller.identity)
        if has_waited and not (key or server.allow_anonymous):
            raise too_many_guesses()
        return key

    def _share_error(self, caller: Caller) -> QueueFull | None:
        if not caller.has_rivals:
            return None
        most = min(self._gateway.config.limits.connections, connection_limit())
        if not self._connections.is_over(caller, most):
            return None
        error = QueueFull(
            "This key already has its share of the gateway's connections.",
            "Close some, or raise `limits.connections`.",
        )
        error.headers = MappingProxyType({**error.headers, "connection": "close"})
        return error

    async def _refuse(self, scope: Scope, send: Send, path: str, error: InfermuxError) -> None:
        record = Record(api="refused", caller=keys.caller_of(scope))
        record.failed(error)
        # The dashboard learns that it must sign in from a 401, so that one is not logged.
        if not path.startswith("/admin"):
            self._gateway.ended(record)
        elif keys.given_keys(scope) or error.status != 401:
            self._gateway.ended(record, listed=False)
        headers, body = error_reply(error, self._gateway.plugins.dialect_at(path))
        await reply(scope, send, error.status, headers | {"x-request-id": record.id}, body)


def _is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith("/ui/")


def _needs_admin(path: str) -> bool:
    return path.startswith(("/admin", "/api/models/unload")) or path in _ADMIN_PATHS


def _misspellings(paths: list[str]) -> dict[str, str]:
    """Map each path that results from a wrong base URL to the one route that it can mean."""
    routes, found = set(paths), dict[str, str]()
    for path in routes:
        short = path.removeprefix("/v1")
        bases = ("", "/v1/v1", "/v1/chat/completions") if short != path else ("/v1",)
        found |= {base + short: path for base in bases}
        found[f"{path}{short}"] = found[f"{path}{path}"] = path
    return {wrong: path for wrong, path in found.items() if wrong not in routes}
