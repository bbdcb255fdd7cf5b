"""How far a download has come."""

import contextlib
import math
import time
from collections.abc import Iterator

from msgspec import Struct

from infermux.core.errors import Cancelled
from infermux.core.record import Phase


class Progress(Struct):
    """In bytes. The download's thread writes it, and anyone may read it."""

    done: int = 0
    total: int = 0


class Tracker(Progress):
    """With what else its model has had to wait for, and a way to stop the download."""

    # The latest of each, on the monotonic clock. One that goes on has no end.
    stages: dict[Phase, tuple[float, float]] = {}
    cancelled: bool = False

    @contextlib.contextmanager
    def stage(self, name: Phase) -> Iterator[None]:
        began = time.monotonic()
        self.stages = self.stages | {name: (began, math.inf)}
        try:
            yield
        finally:
            self.stages = self.stages | {name: (began, time.monotonic())}

    def current(self) -> Phase:
        return next((name for name, (_, end) in self.stages.items() if end == math.inf), "load")

    def since(self, began: float) -> list[tuple[Phase, float, float]]:
        now = time.monotonic()
        parts = [(name, max(a, began), min(b, now)) for name, (a, b) in self.stages.items()]
        return sorted(parts, key=lambda part: part[1])

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled.by_admin()
