"""Exponential backoff after a failure."""

from dataclasses import dataclass

from infermux.core.errors import InfermuxError

FIRST_SECONDS, _MAX_SECONDS = 1.0, 300.0


@dataclass(frozen=True, slots=True)
class Backoff:
    error: InfermuxError
    delay: float
    until: float


def backed_off(previous: Backoff | None, error: InfermuxError, now: float) -> Backoff:
    """Return the backoff after one more failure. Failures during a backoff do not lengthen it."""
    if previous and now < previous.until:
        return previous
    delay = min(previous.delay * 2, _MAX_SECONDS) if previous else FIRST_SECONDS
    return Backoff(error, delay, now + delay)
