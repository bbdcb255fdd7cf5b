"""What has happened to the models, and the latest output of each one's process."""

import time
from collections import deque
from collections.abc import Collection, Iterable

from msgspec import Struct, structs

_LINES, _PROCESSES = 200, 32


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
        self._events: deque[tuple[float, str]] = deque(maxlen=_LINES)
        self._engines: list[EngineLog] = []

    def note(self, text: str) -> None:
        self._events.append((time.time(), text))

    def follow(self, route: Iterable[str], lines: Collection[str]) -> EngineLog:
        """Keep a process's output, which outlives it: that is when it is wanted."""
        model, variant, engine = route
        self._engines.insert(0, EngineLog(model, variant, engine, True, lines))
        self._engines = [e for at, e in enumerate(self._engines) if e.running or at < _PROCESSES]
        return self._engines[0]

    def report(self) -> Logs:
        engines = [structs.replace(log, lines=list(log.lines)) for log in self._engines]
        lines = [
            f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))} {text}"
            for when, text in self._events
        ]
        return Logs(lines, engines, list(self._events))
