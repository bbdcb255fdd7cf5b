"""Noticing that the config file has been saved."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from infermux.config.schema import Reading

POLL_SECONDS = 0.5


async def changes(path: Path, in_force: Reading) -> AsyncIterator[None]:
    """Yields once a changed file has stayed the same for a moment, so never for half of one.

    Polling sees what file events miss: a file replaced by a rename, a swapped link (as Kubernetes
    does), and an edit on a network share.
    """
    taken = last = in_force.stamp
    while True:
        await asyncio.sleep(POLL_SECONDS)
        now = stamp_of(path)
        if now == last != taken:
            taken = now
            yield
        last = now


def stamp_of(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
