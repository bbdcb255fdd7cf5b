"""Every error that a user can meet. Each has a stable code, an HTTP status and a remedy.

Agents retry a 5xx for minutes, so what cannot succeed on a retry is a 4xx.
"""

import difflib
from collections.abc import Iterable
from typing import ClassVar


class InfermuxError(Exception):
    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500

    def __init__(self, cause: str, remedy: str = "", *, param: str | None = None) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy
        self.param = param


class ConfigError(InfermuxError):
    code, status = "invalid_config", 400


class InvalidRequest(InfermuxError):
    code, status = "invalid_request", 400


class UnsupportedModality(InvalidRequest):
    code = "unsupported_modality"


class MediaNotAllowed(InvalidRequest):
    code = "media_not_allowed"


class MediaInvalid(InvalidRequest):
    code = "media_invalid"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"

    @classmethod
    def of(cls, tokens: int, context: int) -> "ContextLengthExceeded":
        # Coding agents match these phrases to decide when to compact a conversation.
        return cls(
            f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum.",
            f"This model's maximum context length is {context} tokens (context_length_exceeded).",
        )


class InvalidModel(InfermuxError):
    """The weights are missing, damaged, or not something that the engine reads."""

    code, status = "invalid_model", 400


class DiskError(InfermuxError):
    """A model cannot be stored. Retrying won't help until someone makes room."""

    code, status = "disk_error", 400


class ModelNotFound(InfermuxError):
    code, status = "model_not_found", 404


class RouteNotFound(InfermuxError):
    code, status = "route_not_found", 404


class MethodNotAllowed(InfermuxError):
    code, status = "method_not_allowed", 405


class RequestTooLarge(InfermuxError):
    code, status = "request_too_large", 413


class EngineFailed(InfermuxError):
    code, status = "engine_failed", 502


class DownloadFailed(InfermuxError):
    code, status = "download_failed", 502


class ShuttingDown(InfermuxError):
    code, status = "shutting_down", 503


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or else lists them."""
    names = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word[:200].casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    if not names:
        return ""
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:30])}{', ...' if len(listed) > 30 else ''}."


def quote(text: str, limit: int = 200) -> str:
    """Someone else's text, fit for a message: on one line, with no control characters."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")
