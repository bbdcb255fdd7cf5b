"""Remembering that a load took the whole gateway down, so that a restart doesn't repeat it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from infermux.core.paths import state_dir


def marker(key: str) -> Path:
    return state_dir("loading", "v1", key)


def crashed_before(key: str) -> bool:
    """Whether a load left its marker behind. Under a held lock, it is another gateway's."""
    # Unlike Path's, this is false in a folder that cannot be entered.
    exists = functools.partial(os.path.exists, marker(key))
    if not exists():
        return False
    try:
        with _lock(key):
            return exists()
    except OSError as error:
        return not isinstance(error, filelock.Timeout)


@contextlib.contextmanager
def marked(key: str) -> Iterator[None]:
    """Keep a marker on disk during a load. With nowhere to keep it, the load goes ahead."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_lock(key))
        with contextlib.suppress(OSError):
            marker(key).parent.mkdir(parents=True, exist_ok=True)
            stack.callback(forget, key)
            marker(key).touch()
        yield


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        marker(key).unlink()


def _lock(key: str) -> filelock.BaseFileLock:
    """Taking one that is held raises a `TimeoutError`, which is an `OSError`."""
    return filelock.FileLock(state_dir("loading", "locks", key), blocking=False)
