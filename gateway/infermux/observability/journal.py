"""What has happened to the models, what has failed, and the latest output of each one's process."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from infermux.core.errors import quote
from infermux.observability.activity import RequestReport

_MAX_EVENTS = 200
_MAX_LOGS = 32


class EngineLog(Struct):
    model: str
    variant: str
    engine: str
    running: bool
    lines: Collection[str]


class Logs(Struct):
    gateway: list[str]
    engines: list[EngineLog]
    # The lines of `gateway`, each as its Unix time and its text.
    events: list[tuple[float, str]] = []


class Journal:
    def __init__(self) -> None:
        self._events: deque[tuple[float, str]] = deque(maxlen=_MAX_EVENTS)
        # These are kept apart, so that a client's failures cannot push out the gateway's own.
        self._failed_requests: deque[tuple[float, str]] = deque(maxlen=_MAX_EVENTS)
        self._engines: list[EngineLog] = []

    def note(self, text: str) -> None:
        self._events.append((time.time(), text))

    def note_failed_request(self, request: RequestReport) -> None:
        route = (
            f"{request.model}/{request.variant or '*'}" if request.model else quote(request.asked)
        )
        text = f"Request {request.id} for {route} failed ({request.outcome}): {request.message}"
        self._failed_requests.append((time.time(), text))

    def note_warning(self, entry: Mapping[str, Any]) -> None:
        """Copy a warning or an error from the log, unless it was just noted. Any thread may."""
        reason, latest = str(entry.get("reason", "")), list(self._events)[-1:]
        if not (reason and latest and reason in latest[0][1]):
            fields = (
                f"{k}={v}" for k, v in entry.items() if k not in ("event", "level", "exc_info")
            )
            self.note(" ".join([f"{entry['level'].capitalize()}: {entry['event']}.", *fields]))

    @contextlib.contextmanager
    def following(self, route: Iterable[str], lines: Collection[str]) -> Iterator[None]:
        """List a process as running within the context, and keep its output afterwards too."""
        model, variant, engine = route
        self._engines.insert(0, followed := EngineLog(model, variant, engine, True, lines))
        self._engines = [e for at, e in enumerate(self._engines) if e.running or at < _MAX_LOGS]
        try:
            yield
        finally:
            followed.running = False

    def report(self) -> Logs:
        engines = [structs.replace(log, lines=list(log.lines)) for log in self._engines]
        events = sorted([*self._events, *self._failed_requests], key=lambda event: event[0])
        lines = [
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))} {text}"
            for when, text in events
        ]
        return Logs(lines, engines, events)
