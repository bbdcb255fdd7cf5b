"""An error in the shape that a path's clients read."""

from infermux.api.chat import encode as chat
from infermux.api.messages import encode as messages
from infermux.core.errors import InfermuxError


def error_reply(path: str, error: InfermuxError) -> tuple[dict[str, str], bytes]:
    """Its headers and its body."""
    dialect = messages if path.startswith("/v1/messages") else chat
    return {"content-type": "application/json", **error.headers}, dialect.error_body(error)
