"""How far a download has come."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from msgspec import Struct

from infermux.core.errors import Cancelled
from infermux.core.record import Phase

if TYPE_CHECKING:
    from tqdm import tqdm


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


def progress_bar(label: str, total: int | None, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """A bar on standard error. Where that is no terminal, it is redrawn only now and then."""
    from tqdm import tqdm

    # Otherwise it starts a thread that never ends.
    tqdm.monitor_interval = 0
    counts = {"total": total, "initial": initial, "unit": unit, "unit_scale": unit == "B"}
    return tqdm(desc=label, mininterval=0.1 if os.isatty(2) else 5, **counts)  # type: ignore[call-overload,no-any-return]
