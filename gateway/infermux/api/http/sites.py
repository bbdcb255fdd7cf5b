"""Which hosts and web pages a request may come through, when no key vouches for it."""

import ipaddress
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from litestar.types import Message, Scope, Send

from infermux.api.http.body import header
from infermux.config.access import is_loopback
from infermux.config.schema import Server
from infermux.core.errors import Forbidden, quote
from infermux.core.record import Caller

# Only /upstream is served under this name, so its pages can have an origin of their own.
UPSTREAM_HOST = "upstream.localhost"
# What a container calls the machine that it runs on. Nobody can register either.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_EXPOSED = (
    b"x-request-id, request-id, x-infermux-variant, x-infermux-engine, x-infermux-device,"
    b" x-infermux-left-out, retry-after"
)


def check_site(scope: Scope, server: Server, caller: Caller) -> None:
    """A page's images, frames and links send no Origin, and a GET of /upstream can do anything."""
    foreign = header(scope, b"sec-fetch-site") in ("cross-site", "same-site")
    # A browser sends that only to HTTPS and loopback.
    page = "/".join(header(scope, b"referer").split("/")[:3])
    foreign = foreign or bool(page and not _is_own_origin(scope, page))
    allowed = (origin := header(scope, b"origin") or page) and origin_allowed(origin, server)
    if foreign and not (allowed or caller.identity):
        raise Forbidden(
            "The gateway takes no request without a key from another site's page.",
            f"Open a server's own pages at {UPSTREAM_HOST}, or see `server.allowed_origins`.",
        )


def is_upstream_host(scope: Scope) -> bool:
    return UPSTREAM_HOST in header(scope, b"host").lower() and host_name(scope) == UPSTREAM_HOST


def host_name(scope: Scope) -> str:
    try:
        return (urlsplit(f"//{header(scope, b'host') or 'localhost'}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_own_origin(scope: Scope, origin: str = "") -> bool:
    origin, host = (origin or header(scope, b"origin")).lower(), header(scope, b"host").lower()
    return origin in ("", f"http://{host}", f"https://{host}")


def origin_allowed(origin: str, server: Server) -> bool:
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


def check_browser(scope: Scope, server: Server) -> None:
    """With no key to stop it, any page open in a browser could drive the gateway."""
    if not host_allowed(name := host_name(scope), server):
        raise Forbidden(
            f"The gateway takes no request without a key for the host {quote(name)}.",
            "Add it to `server.allowed_hosts`.",
        )
    origin = header(scope, b"origin")
    if not (_is_own_origin(scope) or origin_allowed(origin, server)):
        raise Forbidden(
            f"The gateway takes no request without a key from pages of {quote(origin)}.",
            "Add it to `server.allowed_origins`.",
        )


def is_local(scope: Scope) -> bool:
    """Whether a program on this machine sent it, and not through a proxy or from another site."""
    client = scope["client"]
    proxied = any(name in _PROXY_HEADERS for name, _ in scope["headers"])
    named = is_loopback(host_name(scope)) or is_upstream_host(scope)
    return bool(
        client and is_loopback(client[0]) and named and not proxied and _is_own_origin(scope)
    )


def with_cors(send: Send, origin: str, scope: Scope) -> Send:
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
