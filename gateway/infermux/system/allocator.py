"""How the process keeps and returns memory. Most of this does nothing without glibc."""

import asyncio
import ctypes
import gc
import sys
import time
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_YOUNG_SECONDS = 2
# A full collection pauses every reply, so it waits for a lull, up to a point.
_FULL_SECONDS_IDLE, _FULL_SECONDS_BUSY = 60, 600
# The loads and unloads under way. Like the allocator, this belongs to the whole process.
_changing: set[object] = set()


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (found := getattr(ctypes.CDLL(None), function, None)):
        found(*arguments)


def tune_for_serving() -> None:
    """A request makes thousands of objects and a few large buffers, and all soon go."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    # Once glibc has freed a block this large, it stops handing smaller ones back to the system,
    # only to fault them in again for the next request.
    bytes(2**23)


async def collect_regularly(busy: Callable[[], bool], loaded: Callable[[], bool]) -> None:
    """A failure's traceback forms a cycle, which holds its request, media and all.

    Left to its threshold, the collector would let thousands of those pile up. And once the last
    model has gone, the heap that the busiest moment needed goes back to the system.
    """
    last_full, used = time.monotonic(), False
    while True:
        await asyncio.sleep(_YOUNG_SECONDS)
        was_used, used = used, busy() or loaded()
        if was_used and not used:
            release_memory()
        elif time.monotonic() - last_full >= (_FULL_SECONDS_BUSY if busy() else _FULL_SECONDS_IDLE):
            gc.collect()
            last_full = time.monotonic()
        else:
            gc.collect(1)


def release_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it otherwise."""
    gc.collect()
    _glibc("malloc_trim", 0)


def trim_eagerly(who: object, eager: bool) -> None:
    """`malloc_trim` misses the top of each thread's heap, where glibc lets up to 64 MiB stay.

    A low limit would cost a running model page faults, so it holds only while one comes or goes.
    """
    (_changing.add if eager else _changing.discard)(who)
    # Setting either stops glibc from raising both by itself, which it does up to these.
    _glibc("mallopt", _M_MMAP_THRESHOLD, 32 * 2**20)
    _glibc("mallopt", _M_TRIM_THRESHOLD, 2**20 if _changing else 64 * 2**20)
