"""Watches the config file for changes."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from infermux.config.schema import FileVersion

_POLL_SECONDS = 0.5


async def changes(path: Path, loaded: FileVersion) -> AsyncIterator[None]:
    """Yield when the file has changed and then stayed the same for a poll, so is not half saved.

    Polling sees what file events miss: a file replaced by a rename, a swapped link (as Kubernetes
    does), and an edit on a network share.
    """
    reported = last = loaded.stamp
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = stamp_of(path)
        if now == last != reported:
            reported = now
            yield
        last = now


def stamp_of(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
