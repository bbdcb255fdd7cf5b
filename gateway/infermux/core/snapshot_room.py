"""The unreserved system memory that snapshots may use, until a model needs it."""

from typing import Any, Protocol
from weakref import WeakSet


class SnapshotHolder(Protocol):
    def held(self) -> int: ...

    def trim(self) -> None: ...


class SnapshotRoom:
    """The byte limit that all the snapshot stores of one process share."""

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self.holders: WeakSet[SnapshotHolder] = WeakSet()

    def left_for(self, holder: SnapshotHolder) -> int:
        others = (other.held() for other in tuple(self.holders) if other is not holder)
        return max(self.size - sum(others), 0)

    @property
    def overfull(self) -> bool:
        return sum(holder.held() for holder in tuple(self.holders)) > self.size

    def trim(self) -> None:
        """Write the snapshots that do not fit to disk. This blocks."""
        for holder in tuple(self.holders):
            holder.trim()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the size, so that a child process gets a room of its own."""
        return SnapshotRoom, (self.size,)
