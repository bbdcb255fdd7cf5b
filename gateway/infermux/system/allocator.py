"""Tunes garbage collection and glibc's malloc. The malloc calls do nothing without glibc."""

import asyncio
import ctypes
import gc
import sys
import time
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_YOUNG_GC_SECONDS = 2
# A full collection pauses every reply, so it runs less often while requests are running.
_FULL_GC_SECONDS_IDLE, _FULL_GC_SECONDS_BUSY = 60, 600
# The loads and unloads under way. Like the allocator, this belongs to the whole process.
_changing: set[object] = set()


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (found := getattr(ctypes.CDLL(None), function, None)):
        found(*arguments)


def tune_for_serving() -> None:
    """Tune the collector and malloc for requests' many short-lived objects and large buffers."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    # Once glibc has freed a block this large, it stops handing smaller ones back to the system,
    # only to fault them in again for the next request.
    bytes(2**23)


async def collect_regularly(busy: Callable[[], bool], loaded: Callable[[], bool]) -> None:
    """Collect garbage on a timer, and release the heap once the last model has unloaded.

    A failure's traceback forms a cycle that holds its request, with its media. Left to its
    threshold, the collector would let thousands of those pile up.
    """
    last_full, used = time.monotonic(), False
    while True:
        await asyncio.sleep(_YOUNG_GC_SECONDS)
        was_used, used = used, busy() or loaded()
        interval = _FULL_GC_SECONDS_BUSY if busy() else _FULL_GC_SECONDS_IDLE
        if was_used and not used:
            release_memory()
        elif time.monotonic() - last_full >= interval:
            gc.collect()
            last_full = time.monotonic()
        else:
            gc.collect(1)


def release_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it otherwise."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


def trim_eagerly(who: object, eager: bool) -> None:
    """Lower glibc's trim threshold while any caller (`who`) is loading or unloading a model.

    `malloc_trim` misses the top of each thread's heap, where glibc keeps up to 64 MiB. A low
    threshold frees that too, but would cost a running model page faults.
    """
    (_changing.add if eager else _changing.discard)(who)
    # Setting either threshold stops glibc from raising both itself, so use its own maximums.
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 * 2**20)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**20 if _changing else 64 * 2**20)
