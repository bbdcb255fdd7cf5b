"""The batcher's policy: which jobs are admitted first, which run in a step, and on what budget."""

from collections.abc import Sequence

from infermux.runtime.batching.slots import BatchEntry

# After this many skipped steps, a running job is scheduled whatever its priority or adapter.
_MAX_SKIPPED_STEPS = 16
# After this many steps in the queue, a job is admitted next, and no other's priority preempts it.
_MAX_QUEUED_STEPS = 4096
# A new job waits for the step in progress, so a step of low-priority prefill is kept this short.
_LOW_PRIORITY_STEP_SECONDS = 0.1
_MIN_CHUNK_TOKENS, _MIN_IDLE_CHUNK_TOKENS = 32, 8
# A decoding job waits for the whole step, so a step with prefill beside it aims to be this short.
_DECODE_PAUSE_SECONDS = 1.0
# llama.cpp's attention on a CPU works in tiles of this many tokens, and pays for a whole last one.
_TILE_TOKENS = 64


class StepScheduler:
    def __init__(self) -> None:
        self.adapter: str | None = None
        self._seconds_per_token = 1.0

    def admission_order(self, waiting: Sequence[BatchEntry]) -> list[BatchEntry]:
        """Sort the waiting jobs, and age them. Called once a step."""
        for entry in waiting:
            entry.skipped_steps += 1
            entry.is_overdue |= entry.skipped_steps > _MAX_QUEUED_STEPS
        return sorted(waiting, key=lambda entry: (not entry.is_overdue, -entry.rank))

    def schedule(self, running: Sequence[BatchEntry]) -> list[BatchEntry]:
        """Choose the next step's jobs, and their one `adapter`. Switching adapters is slow."""
        leader = max(running, key=lambda entry: entry.skipped_steps)
        if leader.skipped_steps < _MAX_SKIPPED_STEPS:
            leader = max(running, key=lambda entry: (entry.rank, entry.job.adapter == self.adapter))
        self.adapter = leader.job.adapter
        for entry in running:
            is_scheduled = entry.job.adapter == self.adapter and entry.rank >= leader.rank
            entry.skipped_steps = 0 if is_scheduled else entry.skipped_steps + 1
        return [entry for entry in running if not entry.skipped_steps]

    def token_budget(self, batch: Sequence[BatchEntry], budget: int) -> int:
        """Return how much of `budget` a step may use."""
        if any(entry.job.priority == "low" and entry.num_pending > 1 for entry in batch):
            budget = self._short_step_budget(budget, _MIN_CHUNK_TOKENS)
        if any(entry.num_pending == 1 for entry in batch):
            tiles = round(_DECODE_PAUSE_SECONDS / self._seconds_per_token / _TILE_TOKENS)
            budget = min(budget, max(tiles, 1 + len(batch) // _MIN_CHUNK_TOKENS) * _TILE_TOKENS)
        return budget

    def idle_budget(self, budget: int) -> int:
        """Return how much of `budget` a step may use that no request is waiting for."""
        return self._short_step_budget(budget, _MIN_IDLE_CHUNK_TOKENS)

    def _short_step_budget(self, budget: int, min_tokens: int) -> int:
        affordable = int(_LOW_PRIORITY_STEP_SECONDS / self._seconds_per_token)
        return min(budget, max(affordable, min_tokens))

    def record_step(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= _MIN_CHUNK_TOKENS:
            self._seconds_per_token = max(seconds / num_tokens, 1e-6)
