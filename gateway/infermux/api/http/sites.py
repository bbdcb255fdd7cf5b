"""The Host and Origin checks on requests without a key, and CORS."""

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
# A container's names for its host machine. Nobody can register either in public DNS.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_EXPOSED_HEADERS = (
    b"x-request-id, request-id, x-infermux-variant, x-infermux-engine, x-infermux-device,"
    b" x-infermux-left-out, retry-after"
)


def check_site(scope: Scope, server: Server, caller: Caller) -> None:
    """Refuse a keyless request from another site's image, frame or link, which sends no Origin."""
    foreign = header(scope, b"sec-fetch-site") in ("cross-site", "same-site")
    # A browser sends Sec-Fetch-Site only to HTTPS and loopback, so check Referer too.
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
    """Guard against DNS rebinding. That needs a host name, so any IP address is allowed."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        own = socket.gethostname().lower()
        known = ("localhost", "*.localhost", own, f"{own}.local", *server.allowed_hosts)
        known += _CONTAINER_HOSTS
        return name == server.host.lower() or any(fnmatchcase(name, one) for one in known)
    return True


def check_browser(scope: Scope, server: Server) -> None:
    """Refuse an unknown Host or Origin, or any web page could drive a keyless gateway."""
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
    """Whether a program on this machine sent the request, not through a proxy or another site."""
    is_from_here = scope["client"] is not None and is_loopback(scope["client"][0])
    proxied = any(name in _PROXY_HEADERS for name, _ in scope["headers"])
    named = is_loopback(host_name(scope)) or is_upstream_host(scope)
    return is_from_here and named and not proxied and _is_own_origin(scope)


def with_cors(send: Send, origin: str, scope: Scope) -> Send:
    asked = header(scope, b"access-control-request-headers")
    added = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", asked.encode("latin-1")),
        (b"access-control-expose-headers", _EXPOSED_HEADERS),
        (b"access-control-max-age", b"600"),
        (b"vary", b"origin"),
    ]

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return sending
