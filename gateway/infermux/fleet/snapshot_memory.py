"""Keeping the snapshots that are in memory within the CPU's budget."""

import asyncio
from collections.abc import Mapping

from infermux.core.devices import CPU
from infermux.core.model import Model
from infermux.core.snapshot_room import SnapshotRoom
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.state import Instance


class SnapshotMemory:
    """Divides unreserved memory equally among the gateway and its child processes."""

    def __init__(self, ledger: Ledger, models: Mapping[Instance, Model]) -> None:
        self._ledger, self._models = ledger, models
        self.room = SnapshotRoom()

    async def share(self) -> None:
        """Divide the free memory again, and wait until the snapshots fit their shares."""
        pool = self._ledger.pools.get(CPU)
        ready = (model for instance, model in self._models.items() if instance.state == "ready")
        children = [model for model in ready if model.has_own_snapshot_memory]
        free = max(pool.capacity - pool.reserved, 0) if pool else 0
        self.room.size = size = free // (len(children) + 1)
        if self.room.overfull:
            await asyncio.to_thread(self.room.trim)
        await asyncio.gather(*(child.limit_snapshots(size) for child in children))
