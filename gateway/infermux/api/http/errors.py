"""An error in the shape that a path's clients read."""

from infermux.api.dialects.chat.encode import error_body
from infermux.core.dialect import Dialect
from infermux.core.errors import InfermuxError


def error_reply(
    error: InfermuxError, dialect: Dialect | None = None
) -> tuple[dict[str, str], bytes]:
    """Its headers and its body, which is in OpenAI's shape unless the dialect has another."""
    encode = (dialect and dialect.error_body) or error_body
    return {"content-type": "application/json", **error.headers}, encode(error)
