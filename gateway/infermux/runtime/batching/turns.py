"""Which replies a step serves, when they differ in priority or in adapter."""

from collections.abc import Sequence

from infermux.runtime.batching.slots import Slot, Task

# A reply that has sat out so many steps gets the next.
_PATIENCE = 16
# One that has waited so many steps for room in the cache is let in next, and is not set aside.
_QUEUE_PATIENCE = 4096
# Whoever arrives must wait for the step in progress, so one of low priority is kept short.
_BACKGROUND_SECONDS, _LEAST_CHUNK = 0.1, 32


class Turns:
    def __init__(self) -> None:
        self.adapter: str | None = None
        self._seconds_a_token = 1.0

    def next(self, busy: Sequence[Slot]) -> list[Slot]:
        """A step has one adapter, and changing it is slow."""
        tasks = [slot.task for slot in busy if slot.task]
        leader = max(tasks, key=lambda task: task.waited)
        if leader.waited < _PATIENCE:
            leader = max(tasks, key=lambda task: (task.rank, task.job.adapter == self.adapter))
        self.adapter = leader.job.adapter
        for task in tasks:
            served = task.job.adapter == self.adapter and task.rank >= leader.rank
            task.waited = 0 if served else task.waited + 1
        return [slot for slot in busy if slot.task and not slot.task.waited]

    def in_order(self, waiting: Sequence[Task]) -> list[Task]:
        for task in waiting:
            task.waited += 1
            task.overdue |= task.waited > _QUEUE_PATIENCE
        return sorted(waiting, key=lambda task: (not task.overdue, -task.rank))

    def room(self, slots: Sequence[Slot], room: int) -> int:
        """The tokens that a step for these slots may have."""
        if all(slot.task.job.priority != "low" for slot in slots if slot.task and slot.pending > 1):
            return room
        return min(room, max(int(_BACKGROUND_SECONDS / self._seconds_a_token), _LEAST_CHUNK))

    def timed(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_CHUNK:
            self._seconds_a_token = max(seconds / tokens, 1e-6)
