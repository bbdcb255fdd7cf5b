"""Leaving something that failed alone for a while."""

from dataclasses import dataclass

from infermux.core.errors import InfermuxError

FIRST_SECONDS, LONGEST_SECONDS = 1.0, 300.0


@dataclass(frozen=True, slots=True)
class Backoff:
    error: InfermuxError
    delay: float
    until: float


def backed_off(previous: Backoff | None, error: InfermuxError, now: float) -> Backoff:
    """The wait doubles with each failure. Requests that fail together count as one."""
    if previous and now < previous.until:
        return previous
    delay = min(previous.delay * 2, LONGEST_SECONDS) if previous else FIRST_SECONDS
    return Backoff(error, delay, now + delay)
