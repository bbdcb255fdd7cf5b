"""When to retry a download: after it breaks off, and after the hub's rate limit. These block."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import structlog
from tenacity import RetryCallState, Retrying, retry_if_exception

from infermux.core.errors import DownloadFailed
from infermux.weights.disk import file_size

T = TypeVar("T")
# The hub's rate limit counts requests over five minutes.
_MAX_TOTAL_WAIT_SECONDS = 900
_DEFAULT_WAIT_SECONDS = 10

log = structlog.get_logger()


def retry_until_stalled(
    resume: Callable[[], None],
    file: Path,
    is_retryable: Callable[[BaseException], bool],
    max_stalled_attempts: int,
) -> None:
    """Call `resume` until it succeeds, or too many attempts in a row add nothing to `file`."""
    last_size, stalled_attempts = file_size(file), 0

    def has_stalled(_: RetryCallState) -> bool:
        nonlocal last_size, stalled_attempts
        size = file_size(file)
        stalled_attempts = 0 if size > last_size else stalled_attempts + 1
        last_size = size
        return stalled_attempts == max_stalled_attempts

    Retrying(retry=retry_if_exception(is_retryable), stop=has_stalled, reraise=True)(resume)


def retry_if_rate_limited(call: Callable[[], T]) -> T:
    """Call `call`, and after each HTTP 429 wait as long as the hub asks and call it again."""
    retrying = Retrying(
        retry=retry_if_exception(lambda error: http_status(error) == 429),
        wait=lambda state: max(_requested_wait_seconds(state), 1),
        stop=lambda state: state.idle_for + state.upcoming_sleep > _MAX_TOTAL_WAIT_SECONDS,
        before_sleep=lambda state: log.warning(
            "the hub has had too many requests", waiting_seconds=round(state.upcoming_sleep)
        ),
        retry_error_callback=_raise_rate_limited,
    )
    return retrying(call)


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _requested_wait_seconds(state: RetryCallState) -> float:
    error: Any = state.outcome and state.outcome.exception()
    retry_after = error.response.headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    if reset := re.search(r"\bt=(\d+)", error.response.headers.get("ratelimit", "")):
        return float(reset[1])
    try:
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return _DEFAULT_WAIT_SECONDS


def _raise_rate_limited(state: RetryCallState) -> NoReturn:
    raise DownloadFailed(
        f"The hub has had too many requests, and asks for a wait of {state.upcoming_sleep:.0f} s.",
        "Retry then. With HF_TOKEN set, its limits are higher.",
    )
