"""Remembering that a load took the whole gateway down, so that a restart doesn't repeat it.

A marker file exists during each load. Version 2 of its folder changed only how keys are made.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from infermux.core.paths import state_dir
from infermux.fleet.measurements import VariantKey


def left_by_crash(key: VariantKey) -> list[Path]:
    """Return the markers that earlier loads of this variant left behind."""
    markers = state_dir("loading", "v2", key.current), state_dir("loading", "v1", key.v1)
    return [marker for marker in markers if _is_abandoned(marker)]


def _is_abandoned(marker: Path) -> bool:
    # Unlike `Path.exists`, this does not raise in a folder that cannot be entered.
    if not os.path.exists(marker):  # noqa: PTH110
        return False
    try:
        with _lock(marker):
            return os.path.exists(marker)  # noqa: PTH110
    except OSError as error:
        # If the lock is held, another gateway is loading the variant right now.
        return not isinstance(error, filelock.Timeout)


@contextlib.contextmanager
def marked(key: VariantKey) -> Iterator[None]:
    """Keep a marker on disk during a load. With nowhere to keep it, the load goes ahead."""
    marker = state_dir("loading", "v2", key.current)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_lock(marker))
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(forget, marker)
            marker.touch()
        yield


def forget(marker: Path) -> None:
    with contextlib.suppress(OSError):
        marker.unlink()


def _lock(marker: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(state_dir("loading", "locks", marker.name), blocking=False)
