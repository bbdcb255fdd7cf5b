"""Dividing one of the gateway's limits among its keys, so that no key can use all of it."""

from collections import Counter

from infermux.core.record import Caller

# A key may hold this many times what is still free. One key can thus take three quarters.
_HELD_TO_FREE = 3


class KeyShares:
    """Counts how much of a resource each key holds. Use it only on the event loop."""

    def __init__(self) -> None:
        self.total = 0
        self._held = Counter[bytes]()

    def add(self, caller: Caller, amount: int) -> None:
        """Add to what the caller's key holds. A negative amount releases some."""
        self.total += amount
        self._held[caller.identity] += amount
        if not self._held[caller.identity]:
            del self._held[caller.identity]

    def is_over(self, caller: Caller, limit: int, latest: int = 1) -> bool:
        """Whether to refuse the `latest` amount. Call `add` with that amount first."""
        earlier = self._held[caller.identity] - latest
        if not caller.has_rivals:
            return self.total > limit and self.total > latest
        # A key that holds nothing else always gets in.
        return earlier > 0 and earlier + latest > _HELD_TO_FREE * (limit - self.total)
