"""The progress of a download, and progress bars."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from msgspec import Struct

from infermux.core.errors import Cancelled
from infermux.core.record import Phase

if TYPE_CHECKING:
    from tqdm import tqdm


class Progress(Struct):
    """Bytes downloaded. The download's thread writes them, and any thread may read them."""

    done: int = 0
    total: int = 0


class ProgressTracker(Progress):
    """Adds the times of a model's download, conversion and load, and a flag to cancel them."""

    # Each phase's latest start and end, on the monotonic clock. A running one ends at infinity.
    stages: dict[Phase, tuple[float, float]] = {}
    cancelled: bool = False
    # The socket that a download is reading from now.
    connection: socket.socket | None = None

    def cancel(self) -> None:
        """Make the work stop at its next `check`. A read that has stalled ends at once."""
        self.cancelled = True
        if connection := self.connection:
            with contextlib.suppress(OSError):
                # The base class's method, since a TLS socket's own would break its reader's state.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    @contextlib.contextmanager
    def reading(self, connection: socket.socket | None) -> Iterator[None]:
        self.connection = connection
        try:
            self.check()
            yield
        finally:
            self.connection = None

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
        """List each phase with its start and end, clipped to the time from `began` until now."""
        now = time.monotonic()
        spans = self.stages.items()
        clipped = [(name, max(start, began), min(end, now)) for name, (start, end) in spans]
        return sorted(clipped, key=lambda span: span[1])

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled.by_admin()


def redraw_interval_seconds() -> float:
    return 0.1 if os.isatty(2) else 5


def progress_bar(label: str, total: int | None, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """Create a progress bar on standard error."""
    from tqdm import tqdm

    # Otherwise tqdm starts a monitor thread that never ends.
    tqdm.monitor_interval = 0
    counts = {"total": total, "initial": initial, "unit": unit, "unit_scale": unit == "B"}
    return tqdm(desc=label, mininterval=redraw_interval_seconds(), **counts)  # type: ignore[call-overload,no-any-return]
