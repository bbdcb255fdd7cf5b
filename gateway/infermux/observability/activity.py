"""What the gateway has been doing lately, for the dashboard. It holds nothing of any prompt."""

import heapq
import math
import time
from collections import deque
from typing import Any

from msgspec import Struct, structs

from infermux.core.events import LoopOutcome
from infermux.core.interrupts import Interrupt
from infermux.core.record import Phase, Record

_STEP_SECONDS = 5
_NUM_POINTS = 120
_MAX_REQUESTS = 200


class RequestReport(Struct, kw_only=True):
    id: str
    time: float
    api: str
    key: str
    asked: str
    model: str
    variant: str
    engine: str
    device: str
    outcome: str
    message: str
    passed_over: dict[str, str]
    rerouted: bool
    seconds: float
    media_seconds: float
    download_seconds: float
    conversion_seconds: float
    queue_seconds: float
    load_seconds: float
    prefill_seconds: float | None
    decode_seconds: float | None
    prompt: int
    cached: int
    completion: int
    cache_miss: str | None
    loop: LoopOutcome | None

    @classmethod
    def of(cls, record: Record, now: float, cache_miss: str | None) -> "RequestReport":
        phases: dict[str, Any] = record.phases(now)
        return cls(
            id=record.id,
            time=time.time(),
            api=record.api,
            key=record.caller.name,
            asked=record.asked,
            model=record.model,
            variant=record.variant,
            engine=record.engine,
            device=record.device,
            outcome=record.outcome,
            message=record.message,
            passed_over=record.passed_over,
            rerouted=record.rerouted and not record.has_failed,
            prompt=record.usage.prompt,
            cached=record.usage.cached,
            completion=record.usage.completion,
            cache_miss=cache_miss,
            loop=record.loop,
            **phases,
        )


class RunningRequest(Struct):
    id: str
    api: str
    key: str
    model: str
    variant: str
    priority: str
    phase: Phase
    seconds: float
    # The deltas of the reply so far, each about a token.
    pieces: int


class Point(Struct):
    """The requests that ended in the step that begins at `time`. The seconds are means."""

    time: float
    requests: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: float = 0
    first_token_seconds: float | None = None
    request_seconds: float | None = None
    # The requests that had a first token, which the means are over.
    answered: int = 0


class ActivityReport(Struct):
    step_seconds: int
    running: int
    waiting: int
    points: list[Point]


class Activity:
    def __init__(self) -> None:
        self.requests: deque[RequestReport] = deque(maxlen=_MAX_REQUESTS)
        # The requests in progress, by id.
        self.live: dict[str, Record] = {}
        # By id, the callback that ends each request that an admin can cancel now.
        self.interrupts: dict[str, Interrupt] = {}
        # By the number of steps on the monotonic clock.
        self._points: dict[int, Point] = {}

    def ended(self, record: Record, report: RequestReport, now: float) -> None:
        self.live.pop(record.id, None)
        self.requests.appendleft(report)
        step = int(now // _STEP_SECONDS)
        if step not in self._points:
            self._points = {at: p for at, p in self._points.items() if at > step - _NUM_POINTS}
            self._points[step] = Point(0)
        point = self._points[step]
        point.requests += 1
        point.failed += record.has_failed
        point.prompt_tokens += report.prompt
        if record.first_token:
            point.answered += 1
            waited, count = record.first_token - record.arrived, point.answered
            point.first_token_seconds = _running_mean(point.first_token_seconds, waited, count)
            point.request_seconds = _running_mean(point.request_seconds, report.seconds, count)
            tokens = report.completion or record.pieces
            _spread_tokens(self._points, tokens, record.first_token, now)

    def running(self) -> list[Record]:
        """List the requests in an engine, and then the oldest that are waiting."""
        live = self.live.values()
        return heapq.nsmallest(_MAX_REQUESTS, live, key=lambda r: (r.leased is None, r.arrived))

    def report(self) -> ActivityReport:
        now = time.monotonic()
        last, offset = int(now // _STEP_SECONDS), time.time() - now
        points = {
            at: structs.replace(self._points.get(at) or Point(0), time=at * _STEP_SECONDS + offset)
            for at in range(last - _NUM_POINTS + 1, last + 1)
        }
        for record in self.live.values():
            if record.first_token:
                _spread_tokens(points, record.pieces, record.first_token, now)
        running = sum(record.leased is not None for record in self.live.values())
        return ActivityReport(_STEP_SECONDS, running, len(self.live) - running, [*points.values()])


def _running_mean(mean: float | None, value: float, count: int) -> float:
    return value if mean is None else mean + (value - mean) / count


def _spread_tokens(points: dict[int, Point], tokens: int, began: float, ended: float) -> None:
    """Share a reply's tokens among the steps in which it was written."""
    first, last = began / _STEP_SECONDS, ended / _STEP_SECONDS
    for at in range(max(math.floor(first), int(last) - _NUM_POINTS + 1), int(last) + 1):
        share = (min(last, at + 1) - max(first, at)) / (last - first) if last > first else 1
        points.setdefault(at, Point(0)).completion_tokens += tokens * share
