"""An error in the shape that a path's clients read."""

from typing import Any

from litestar.enums import ScopeType
from litestar.types import Scope, Send

from infermux.api.dialects.chat.encode import error_body
from infermux.core.dialect import Dialect
from infermux.core.errors import InfermuxError


def error_reply(
    error: InfermuxError, dialect: Dialect | None = None
) -> tuple[dict[str, str], bytes]:
    """Its headers and its body, which is in OpenAI's shape unless the dialect has another."""
    encode = (dialect and dialect.error_body) or error_body
    return {"content-type": "application/json", **error.headers}, encode(error)


async def reply(
    scope: Scope, send: Send, status: int, headers: dict[str, str], body: bytes
) -> None:
    """A whole reply, which refuses a WebSocket if one was asked for."""
    kind = "websocket.http.response" if scope["type"] == ScopeType.WEBSOCKET else "http.response"
    headers = headers | ({"content-length": str(len(body))} if body else {})
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    message: Any = {"type": f"{kind}.start", "status": status, "headers": pairs}
    await send(message)
    message = {"type": f"{kind}.body", "body": body, "more_body": False}
    await send(message)
