"""Keeping the snapshots that are in memory within the CPU's budget."""

import asyncio
from collections.abc import Mapping

from msgspec import structs

from infermux.core.devices import CPU
from infermux.core.engine import Model, SealingKey, SnapshotBudget
from infermux.core.snapshot_room import SnapshotRoom
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.state import Instance


class SnapshotMemory:
    """What no instance has reserved is shared equally by the gateway and each child."""

    def __init__(self, ledger: Ledger, models: Mapping[Instance, Model]) -> None:
        self._ledger, self._models = ledger, models
        self.room = SnapshotRoom()
        # Set while the gateway is running.
        self.sealing_key: SealingKey | None = None

    def within(self, budget: SnapshotBudget) -> SnapshotBudget:
        room, key = self.room if budget.memory else None, self.sealing_key if budget.disk else None
        return structs.replace(budget, room=room, sealing_key=key)

    async def share(self) -> None:
        """Returns once what no longer fits has left memory."""
        pool = self._ledger.pools.get(CPU)
        ready = (model for instance, model in self._models.items() if instance.state == "ready")
        children = [tell for model in ready if (tell := getattr(model, "limit_snapshots", None))]
        free = max(pool.capacity - pool.reserved, 0) if pool else 0
        self.room.size = size = free // (len(children) + 1)
        if self.room.overfull:
            await asyncio.to_thread(self.room.trim)
        await asyncio.gather(*(tell(size) for tell in children))
