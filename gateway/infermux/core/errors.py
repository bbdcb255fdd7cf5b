"""Every error that a user can meet. Each has a stable code, an HTTP status and a remedy.

Agents retry a 5xx for minutes, so what cannot succeed on a retry is a 4xx.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import ClassVar, Self

# An absolute path of two parts or more that is not one of the gateway's routes.
_FILE_PATH = re.compile(
    r"(?<![\w.:/#~-])(?!/(?:v\d|api|admin|upstream)/)(?:/[^\s/'\"`]+){2,}|\b[A-Za-z]:\\[^\s'\"`]+"
)


class InfermuxError(Exception):
    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    headers: Mapping[str, str] = MappingProxyType({})
    # Set if only an admin may see the cause and the remedy. Other callers are told this instead.
    public_cause: str | None = None
    # The engine that `infermux engines install` could add to fix this, if there is one.
    engine_to_install: str | None = None

    def __init__(self, cause: str, remedy: str = "", *, param: str | None = None) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy
        self.param = param

    @property
    def message(self) -> str:
        """The error's text as valid Unicode, which a quoted file name may not be."""
        return str(self).encode(errors="backslashreplace").decode()

    def fresh(self) -> Self:
        """Return a copy with no traceback, whose frames would keep a request's data alive."""
        copy = type(self)(self.cause, self.remedy)
        vars(copy).update(vars(self))
        return copy

    def fixed_by_installing(self, engine: str | None) -> Self:
        self.engine_to_install = engine
        return self

    def for_guest(self, request_id: str = "") -> Self:
        """Return a copy for a non-admin caller, which shows no path, engine log or other model."""
        cause, remedy = (_FILE_PATH.sub("[a path]", text) for text in (self.cause, self.remedy))
        if self.public_cause is not None:
            cause = self.public_cause
            remedy = request_id and f"The gateway's admin can look up request {request_id}."
        copy = type(self)(cause, remedy)
        vars(copy).update(vars(self) | {"cause": cause, "remedy": remedy})
        return copy


class ConfigError(InfermuxError):
    code, status = "invalid_config", 400
    public_cause = "The gateway's config does not allow this."


class InvalidRequest(InfermuxError):
    code, status = "invalid_request", 400


class UnsupportedModality(InvalidRequest):
    code = "unsupported_modality"


class MediaNotAllowed(InvalidRequest):
    code = "media_not_allowed"


class MediaInvalid(InvalidRequest):
    code = "media_invalid"


class MediaFetchFailed(InvalidRequest):
    code = "media_fetch_failed"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"
    # The prompt's length and the window, if they are known.
    tokens = context = 0
    _general_remedy: str | None = None

    @classmethod
    def of(cls, tokens: int, context: int) -> "ContextLengthExceeded":
        # Coding agents match these phrases to decide when to compact a conversation.
        error = cls(
            f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum.",
            f"This model's maximum context length is {context} tokens (context_length_exceeded).",
        )
        error.tokens, error.context = tokens, context
        return error

    def of_item(self, param: str, index: int) -> "ContextLengthExceeded":
        """Return this error for one of the texts that were to be embedded or ranked."""
        # An engine may have named the item already, but by its index in one batch of the request.
        general = self.remedy if self._general_remedy is None else self._general_remedy
        remedy = (
            f"{general} Shorten or split `{param}[{index}]`. To have it cut, send "
            "`truncate_prompt_tokens: -1`, or set `truncate = true` for the model."
        )
        error = ContextLengthExceeded(self.cause, remedy.strip(), param=param)
        error._general_remedy = general
        return error


class ModelTooLarge(InfermuxError):
    code, status = "model_too_large", 400
    public_cause = "The model does not fit in this machine's memory."


class InvalidModel(InfermuxError):
    """The weights are missing, damaged, or not something that the engine reads."""

    code, status = "invalid_model", 400
    public_cause = "The model cannot be used, because of its files or its settings."


class NotAccepted(InvalidModel):
    """No installed engine takes the variant. That is normal in a config for several machines."""


class LoopDetected(InfermuxError):
    """A forwarding loop. Not an `InvalidRequest`, so that the sender tries its next variant."""

    code, status = "loop_detected", 400
    public_cause = "The model's server leads back to this gateway."


class DiskError(InfermuxError):
    """A model cannot be stored. Retrying won't help until someone makes room."""

    code, status = "disk_error", 400
    public_cause = "The gateway cannot use its disk."


class InvalidApiKey(InfermuxError):
    code, status = "invalid_api_key", 401
    headers = MappingProxyType({"www-authenticate": "Bearer"})


class Forbidden(InfermuxError):
    code, status = "forbidden", 403


class ModelNotFound(InfermuxError):
    code, status = "model_not_found", 404


class NotStored(InfermuxError):
    code, status = "not_stored", 404


class RouteNotFound(InfermuxError):
    code, status = "route_not_found", 404


class MethodNotAllowed(InfermuxError):
    code, status = "method_not_allowed", 405


class RequestTimeout(InfermuxError):
    code, status = "request_timeout", 408


class RequestTooLarge(InfermuxError):
    code, status = "request_too_large", 413


class QueueFull(InfermuxError):
    code, status = "queue_full", 429
    headers = MappingProxyType({"retry-after": "2"})

    @classmethod
    def of(cls, waiting: int) -> "QueueFull":
        return cls(f"{waiting} requests are already waiting.", "Retry, or raise `limits.waiting`.")


class RateLimited(InfermuxError):
    code, status = "rate_limited", 429
    # True if a server's quota is spent, so that waiting a moment will not help.
    is_lasting = False


class AllowanceSpent(InfermuxError):
    code, status = "insufficient_quota", 429


class Cancelled(InfermuxError):
    code, status = "cancelled", 499

    @classmethod
    def by_admin(cls) -> "Cancelled":
        return cls("The gateway's admin cancelled this.", "Ask them before you send it again.")


class EngineFailed(InfermuxError):
    code, status = "engine_failed", 502
    public_cause = "The model's engine failed."


class OutOfMemory(EngineFailed):
    """If a load raises this, the gateway makes more room and tries once more."""


class DownloadFailed(InfermuxError):
    code, status = "download_failed", 502
    public_cause = "The model could not be fetched."


class SourceUnavailable(DownloadFailed):
    """A source cannot be reached, or lacks what was asked for. Another source may do."""


class NoDevice(InfermuxError):
    code, status = "no_device", 503
    public_cause = "No device can run the model now."


class ShuttingDown(InfermuxError):
    code, status = "shutting_down", 503


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest of `known`, or else lists them."""
    names = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word[:200].casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    if not names:
        return ""
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:30])}{', ...' if len(listed) > 30 else ''}."


def quote(text: str, limit: int = 200) -> str:
    """Quote untrusted text for a message: shortened, on one line, with no control characters."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")
