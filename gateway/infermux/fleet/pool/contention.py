"""Keeping gateways that borrow from each other out of a deadlock.

A borrower holds memory on some machines while it waits for memory on another. It may wait only for
its juniors. If a senior borrower is at work on that machine, it gives way: it releases all that it
holds, and starts again with the seniority that it had. So no cycle of waits can form, and every
borrower becomes the most senior in the end.
"""

import contextlib
from collections.abc import Callable, Iterator

from infermux.fleet.pool.protocol import Seniority


class Contenders:
    """The borrowers, ours or others', that want memory here and may still lack some elsewhere."""

    def __init__(self) -> None:
        self._is_gathering: dict[Callable[[], bool], Seniority] = {}

    @contextlib.contextmanager
    def entered(self, seniority: Seniority, is_gathering: Callable[[], bool]) -> Iterator[None]:
        self._is_gathering[is_gathering] = seniority
        try:
            yield
        finally:
            del self._is_gathering[is_gathering]

    def has_senior_to(self, seniority: Seniority) -> bool:
        pairs = self._is_gathering.items()
        return any(other < seniority and is_gathering() for is_gathering, other in pairs)
