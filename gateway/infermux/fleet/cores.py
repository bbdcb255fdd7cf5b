"""Dividing the CPU's cores among the models that are at work on it.

llama.cpp's threads spin while they wait, so with more threads than cores, every model is slow.
"""

from collections.abc import Mapping

from infermux.core.devices import CPU
from infermux.core.model import Model
from infermux.scheduling.state import LOW, Instance

# The limit for the only busy model, whose config may give it more threads than there are cores.
_NO_THREAD_LIMIT = 512


class Cores:
    def __init__(self, models: Mapping[Instance, Model]) -> None:
        self.count = 1
        self._models = models
        self._working: list[Instance] = []
        self._background: list[Instance] = []

    def share(self) -> None:
        """Tell each busy model its number of threads. Called whenever a lease begins or ends."""
        working = [i for i in self._models if i.leases and i.kind == CPU]
        background = [i for i in working if i.by_rank[LOW] == i.leases]
        if background == working:
            background = []
        if (working, background) == (self._working, self._background):
            return
        self._working, self._background = working, background
        # Beside other work, a model that has only low-priority requests gets one core.
        others = [instance for instance in working if instance not in background]
        share, spare = divmod(max(self.count - len(background), 0), len(others) or 1)
        counts = {instance: share + (at < spare) for at, instance in enumerate(others)}
        for instance in working:
            threads = max(counts.get(instance, 1), 1) if len(working) > 1 else _NO_THREAD_LIMIT
            self._models[instance].use_threads(threads)
