"""What the gateway has been doing lately, for the dashboard. It holds nothing of any prompt."""

import heapq
import math
import time
from collections import deque
from typing import Any

from msgspec import Struct, structs

from infermux.core.record import Phase, Record

STEP_SECONDS, _POINTS, _REQUESTS = 5, 120, 200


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

    @classmethod
    def of(cls, record: Record, now: float) -> "RequestReport":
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
            rerouted=record.rerouted and record.outcome in ("ok", "cancelled"),
            prompt=record.usage.prompt,
            cached=record.usage.cached,
            completion=record.usage.completion,
            cache_miss=record.cache_miss,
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
    # The pieces of its reply so far, each about a token.
    pieces: int

    @classmethod
    def of(cls, record: Record, now: float) -> "RunningRequest":
        route = record.caller.name, record.model, record.variant, record.priority
        seconds = round(now - record.arrived, 3)
        return cls(record.id, record.api, *route, record.phase, seconds, record.pieces)


class Point(Struct):
    """The step that begins at `time`. Its seconds are means, over the requests that ended in it."""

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
        self.requests: deque[RequestReport] = deque(maxlen=_REQUESTS)
        # The requests in progress, by id.
        self.live: dict[str, Record] = {}
        # By the number of steps on the monotonic clock.
        self._points: dict[int, Point] = {}

    def ended(self, record: Record, report: RequestReport, now: float) -> None:
        self.live.pop(record.id, None)
        self.requests.appendleft(report)
        step = int(now // STEP_SECONDS)
        if step not in self._points:
            self._points = {at: p for at, p in self._points.items() if at > step - _POINTS}
            self._points[step] = Point(0)
        point = self._points[step]
        point.requests += 1
        point.failed += record.outcome not in ("ok", "cancelled")
        point.prompt_tokens += report.prompt
        if record.first_token:
            point.answered += 1
            waited, count = record.first_token - record.arrived, point.answered
            point.first_token_seconds = _mean(point.first_token_seconds, waited, count)
            point.request_seconds = _mean(point.request_seconds, report.seconds, count)
            _spread(self._points, report.completion or record.pieces, record.first_token, now)

    def running(self) -> list[RunningRequest]:
        """Those in an engine, and then the oldest that are waiting."""
        now, live = time.monotonic(), self.live.values()
        shown = heapq.nsmallest(_REQUESTS, live, key=lambda r: (r.leased is None, r.arrived))
        return [RunningRequest.of(record, now) for record in shown]

    def report(self) -> ActivityReport:
        now = time.monotonic()
        last, offset = int(now // STEP_SECONDS), time.time() - now
        points = {
            at: structs.replace(self._points.get(at) or Point(0), time=at * STEP_SECONDS + offset)
            for at in range(last - _POINTS + 1, last + 1)
        }
        for record in self.live.values():
            if record.first_token:
                _spread(points, record.pieces, record.first_token, now)
        running = sum(record.leased is not None for record in self.live.values())
        return ActivityReport(STEP_SECONDS, running, len(self.live) - running, [*points.values()])


def _mean(mean: float | None, value: float, count: int) -> float:
    return value if mean is None else mean + (value - mean) / count


def _spread(points: dict[int, Point], tokens: int, began: float, ended: float) -> None:
    """Share a reply's tokens among the steps in which it was written."""
    first, last = began / STEP_SECONDS, ended / STEP_SECONDS
    for at in range(max(math.floor(first), int(last) - _POINTS + 1), int(last) + 1):
        share = (min(last, at + 1) - max(first, at)) / (last - first) if last > first else 1
        points.setdefault(at, Point(0)).completion_tokens += tokens * share
