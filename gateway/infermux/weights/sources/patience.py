"""Waiting for as long as the hub says, when it has had too many requests."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

import structlog

from infermux.core.errors import DownloadFailed

T = TypeVar("T")
# The hub counts requests over five minutes.
_MOST_SECONDS, _UNTOLD_SECONDS = 900, 10

log = structlog.get_logger()


def status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def patiently(call: Callable[[], T]) -> T:
    """Repeats a call that the hub answers with 429. Blocks."""
    waited = 0.0
    while True:
        try:
            return call()
        except Exception as error:
            if status_of(error) != 429:
                raise
            seconds = max(_told(error.response.headers), 1)  # type: ignore[attr-defined]
        if (waited := waited + seconds) > _MOST_SECONDS:
            raise DownloadFailed(
                f"The hub has had too many requests, and asks for a wait of {seconds:.0f} s.",
                "Retry then. With HF_TOKEN set, its limits are higher.",
            )
        log.warning("the hub has had too many requests", waiting_seconds=round(seconds))
        time.sleep(seconds)


def _told(headers: "dict[str, str]") -> float:
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return float(after)
    if reset := re.search(r"\bt=(\d+)", headers.get("ratelimit", "")):
        return float(reset[1])
    try:
        return (parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return _UNTOLD_SECONDS
