"""Remembering that a load took the whole gateway down, so that a restart doesn't repeat it."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from infermux.core.paths import state_dir


def marker(key: str) -> Path:
    return state_dir("loading", "v1", key)


def crashed_before(key: str) -> bool:
    """Whether a load left its marker behind. One that is locked is another gateway's, under way."""
    try:
        with marker(key).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def marked(key: str) -> Iterator[None]:
    """Keep a marker on disk during a load. With nowhere to keep it, the load goes ahead."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            marker(key).parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(marker(key).open("ab"))
            stack.callback(forget, key)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        marker(key).unlink()
