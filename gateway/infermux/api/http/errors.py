"""Sending an error, in the shape that a path's clients read."""

from typing import Any

import structlog
from litestar.enums import ScopeType
from litestar.types import Scope, Send

from infermux.api.dialects.chat.encode import error_body
from infermux.core.dialect import Dialect
from infermux.core.errors import InfermuxError, RouteNotFound, quote

log = structlog.get_logger()


def internal_error(raised: Exception, **log_fields: str) -> InfermuxError:
    """Log an unexpected exception, and return the error that the client gets."""
    log.error("request failed", exc_info=raised, **log_fields)
    return InfermuxError("The gateway failed.", "Its log has the details.")


def no_route(path: str) -> RouteNotFound:
    remedy = "A base_url ends in /v1, and /schema lists the routes."
    return RouteNotFound(f"There is no route {quote(path)}.", remedy)


def error_reply(
    error: InfermuxError, dialect: Dialect | None = None
) -> tuple[dict[str, str], bytes]:
    """Return the headers and the body, in OpenAI's shape unless the dialect has its own."""
    encode = (dialect and dialect.error_body) or error_body
    return {"content-type": "application/json", **error.headers}, encode(error)


async def reply(
    scope: Scope, send: Send, status: int, headers: dict[str, str], body: bytes
) -> None:
    """Send a whole HTTP reply. To a WebSocket's handshake, that is a refusal."""
    kind = "websocket.http.response" if scope["type"] == ScopeType.WEBSOCKET else "http.response"
    headers = headers | ({"content-length": str(len(body))} if body else {})
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    message: Any = {"type": f"{kind}.start", "status": status, "headers": pairs}
    await send(message)
    message = {"type": f"{kind}.body", "body": body, "more_body": False}
    await send(message)
