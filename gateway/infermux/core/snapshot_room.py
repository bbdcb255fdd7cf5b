"""The system memory that models leave to snapshots, which give way whenever a model needs it."""

from typing import Any, Protocol
from weakref import WeakSet


class Holder(Protocol):
    def held(self) -> int: ...

    def trim(self) -> None: ...


class SnapshotRoom:
    """One for all the engines of a process."""

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self.holders: WeakSet[Holder] = WeakSet()

    def left_for(self, holder: Holder) -> int:
        others = (other.held() for other in tuple(self.holders) if other is not holder)
        return max(self.size - sum(others), 0)

    @property
    def overfull(self) -> bool:
        return sum(holder.held() for holder in tuple(self.holders)) > self.size

    def trim(self) -> None:
        """Blocks, while what no longer fits is written to disk."""
        for holder in tuple(self.holders):
            holder.trim()

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process has one of its own."""
        return SnapshotRoom, (self.size,)
