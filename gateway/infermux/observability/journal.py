"""What has happened to the models, and the latest output of each one's process."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, structs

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
        self._engines: list[EngineLog] = []

    def note(self, text: str) -> None:
        self._events.append((time.time(), text))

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
        lines = [
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))} {text}"
            for when, text in self._events
        ]
        return Logs(lines, engines, list(self._events))
