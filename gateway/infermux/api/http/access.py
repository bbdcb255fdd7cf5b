"""Who may call what. This wraps the whole app, so no route can be left out of it."""

import hashlib
import hmac
import ipaddress
import math
import socket
import time
from fnmatch import fnmatchcase
from functools import partial
from urllib.parse import urlsplit

from litestar.types import ASGIApp, Message, Receive, Scope, Send

from infermux.api.http.body import header
from infermux.api.http.errors import error_reply, reply
from infermux.api.http.spellings import misspellings
from infermux.config.access import is_loopback
from infermux.config.schema import Key, Server
from infermux.core.errors import (
    Forbidden,
    InfermuxError,
    InvalidApiKey,
    RateLimited,
    quote,
)
from infermux.core.record import Caller, Record
from infermux.service.gateway import Gateway
from infermux.serving.tenants import has_several, tenant_of

_OPEN = ("/", "/health", "/ready", "/ui")
# These change the config, and so need what /admin needs.
_CHANGES = ("/api/pull", "/api/create", "/api/copy", "/api/delete")
# Only /upstream is served under this name, so its pages can have an origin of their own.
UPSTREAM_HOST = "upstream.localhost"
# What a container calls the machine that it runs on. Nobody can register either.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_EXPOSED = (
    b"x-request-id, request-id, x-infermux-variant, x-infermux-engine, x-infermux-device,"
    b" retry-after"
)


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["state"]["caller"]
    return caller


def count_as(scope: Scope, requests: int) -> None:
    """Against its key's rate, which has been charged for one."""
    if requests > 1 and (spend := scope["state"].get("spend")):
        spend(requests, paid=1)


def require_admin(scope: Scope, server: Server, what: str) -> None:
    if not (server.api_keys or server.admin_keys):
        _check_local(scope, what)
    elif not _matching(given := _given_keys(scope), server.admin_keys):
        error = Forbidden if _matching(given, server.api_keys) else InvalidApiKey
        raise error(f"{what} takes an admin key.", "Send one of `server.admin_keys`.")


def check_site(scope: Scope, server: Server) -> None:
    """A page's images, frames and links send no Origin, and a GET of /upstream can do anything."""
    foreign = header(scope, b"sec-fetch-site") in ("cross-site", "same-site")
    # A browser sends that only to HTTPS and loopback.
    page = "/".join(header(scope, b"referer").split("/")[:3])
    foreign = foreign or bool(page and not _is_own_origin(scope, page))
    allowed = (origin := header(scope, b"origin") or page) and _origin_allowed(origin, server)
    if foreign and not (allowed or caller_of(scope).identity):
        raise Forbidden(
            "The gateway takes no request without a key from another site's page.",
            f"Open a server's own pages at {UPSTREAM_HOST}, or see `server.allowed_origins`.",
        )


class Access:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        self._misspellings = misspellings([*gateway.plugins.endpoints, "/v1/models"])
        # By key: the requests that it may make now, and when that was worked out.
        self._buckets: dict[str, tuple[float, float]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # As the router will read it.
        path = "/" + "/".join(filter(None, scope["path"].strip().split("/")))
        if meant := self._misspellings.get(path):
            scope["path"] = path = meant
        server, origin = self._gateway.config.server, header(scope, b"origin")
        admin = path.startswith("/admin") or path in _CHANGES
        upstream = path.startswith("/upstream/")
        method = scope.get("method")
        if origin and not admin and _origin_allowed(origin, server):
            send = _with_cors(send, origin, scope)
            if method == "OPTIONS":
                await reply(scope, send, 204, {}, b"")
                return
        key = None
        try:
            if not upstream and _is_upstream_host(scope):
                raise Forbidden(f"{UPSTREAM_HOST} serves only /upstream.", "Use localhost.")
            is_open = path in _OPEN or path.startswith("/ui/")
            if admin:
                require_admin(scope, server, path if path in _CHANGES else "/admin")
            key = None if is_open else _admit(scope, path, server)
            counts = upstream or (method == "POST" and not admin and path != "/api/show")
            if key and key.requests_per_minute and counts:
                self._spend(key.key, key.requests_per_minute)
                scope["state"]["spend"] = partial(self._spend, key.key, key.requests_per_minute)
        except InfermuxError as error:
            record = Record(api="refused", caller=_caller(key, server) if key else Caller())
            record.failed(error)
            # The dashboard learns that it must sign in by being refused.
            if not path.startswith("/admin"):
                self._gateway.ended(record)
            elif _given_keys(scope) or error.status != 401:
                self._gateway.ended(record, listed=False)
            headers, body = error_reply(error, self._gateway.plugins.dialect_at(path))
            await reply(scope, send, error.status, headers | {"x-request-id": record.id}, body)
            return
        scope["state"]["caller"] = _caller(key, server)
        await self._app(scope, receive, send)

    def _spend(self, key: str, per_minute: int, count: int = 1, paid: int = 0) -> None:
        now = time.monotonic()
        left, then = self._buckets.get(key, (per_minute, now))
        left = min(left + (now - then) * per_minute / 60, per_minute)
        if (short := count - paid - left) > 0:
            cause = f"This key is limited to {per_minute} requests a minute"
            remedy = "Lower `n`" if count > per_minute else "Wait"
            error = RateLimited(
                f"{cause}, and this counts as {count}." if count > 1 else f"{cause}.",
                f"{remedy}, or raise its `requests_per_minute`.",
            )
            error.headers = {"retry-after": str(min(math.ceil(short * 60 / per_minute), 60))}
            self._buckets[key] = left + paid, now
            raise error
        self._buckets[key] = left + paid - count, now


def _caller(key: Key | None, server: Server) -> Caller:
    if not (server.api_keys or server.admin_keys):
        return Caller(ceiling="high")
    if key is None:
        return Caller(among_others=has_several(server))
    rights = key.name, key.models, _digest(key.key), key.priority, key.priority
    return Caller(*rights, tenant_of(key), has_several(server))


def _admit(scope: Scope, path: str, server: Server) -> Key | None:
    """The caller's key, or None for one who needs none."""
    has_keys = bool(server.api_keys or server.admin_keys)
    given = _given_keys(scope) if has_keys else []
    if key := _matching(given, server.admin_keys):
        return key
    key = _matching(given, server.api_keys)
    if key or (path == "/metrics" and server.public_metrics):
        return key
    if has_keys and (path == "/metrics" or not server.allow_anonymous):
        cause = "The API key is not valid." if given else "The request has no API key."
        raise InvalidApiKey(cause, "Send one as `Authorization: Bearer KEY`, or as `x-api-key`.")
    _check_browser(scope, server)
    return None


def _given_keys(scope: Scope) -> list[bytes]:
    scheme, _, token = header(scope, b"authorization").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", header(scope, b"x-api-key"))
    return [_digest(text.strip()) for text in given if text.strip()]


def _digest(key: str) -> bytes:
    """Of one length, so that comparing shows nothing of a key's."""
    return hashlib.blake2s(key.encode()).digest()


def _matching(given: list[bytes], keys: tuple[Key, ...]) -> Key | None:
    found = [key for key in keys for one in given if hmac.compare_digest(_digest(key.key), one)]
    return found[0] if found else None


def _is_upstream_host(scope: Scope) -> bool:
    return UPSTREAM_HOST in header(scope, b"host").lower() and host_name(scope) == UPSTREAM_HOST


def host_name(scope: Scope) -> str:
    try:
        return (urlsplit(f"//{header(scope, b'host') or 'localhost'}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_own_origin(scope: Scope, origin: str = "") -> bool:
    origin, host = (origin or header(scope, b"origin")).lower(), header(scope, b"host").lower()
    return origin in ("", f"http://{host}", f"https://{host}")


def _origin_allowed(origin: str, server: Server) -> bool:
    return "*" in server.allowed_origins or origin.lower() in server.allowed_origins


def host_allowed(name: str, server: Server) -> bool:
    """A web page can point only its own name at this machine, so any address is safe."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        own = socket.gethostname().lower()
        known = ("localhost", "*.localhost", own, f"{own}.local", *server.allowed_hosts)
        known += _CONTAINER_HOSTS
        return name == server.host.lower() or any(fnmatchcase(name, one) for one in known)
    return True


def _check_browser(scope: Scope, server: Server) -> None:
    """With no key to stop it, any page open in a browser could drive the gateway."""
    if not host_allowed(name := host_name(scope), server):
        raise Forbidden(
            f"The gateway takes no request without a key for the host {quote(name)}.",
            "Add it to `server.allowed_hosts`.",
        )
    origin = header(scope, b"origin")
    if not (_is_own_origin(scope) or _origin_allowed(origin, server)):
        raise Forbidden(
            f"The gateway takes no request without a key from pages of {quote(origin)}.",
            "Add it to `server.allowed_origins`.",
        )


def _check_local(scope: Scope, what: str) -> None:
    client = scope["client"]
    proxied = any(header(scope, name) for name in (b"forwarded", b"x-forwarded-for", b"x-real-ip"))
    named = is_loopback(host_name(scope)) or _is_upstream_host(scope)
    local = client and is_loopback(client[0]) and named
    if proxied or not (local and _is_own_origin(scope)):
        raise Forbidden(
            f"With no key, {what} answers only programs on the gateway's own machine.",
            "Call it there, at 127.0.0.1 or localhost, or set `server.admin_keys`.",
        )


def _with_cors(send: Send, origin: str, scope: Scope) -> Send:
    asked = header(scope, b"access-control-request-headers")
    added = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", asked.encode("latin-1")),
        (b"access-control-expose-headers", _EXPOSED),
        (b"access-control-max-age", b"600"),
        (b"vary", b"origin"),
    ]

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return sending
