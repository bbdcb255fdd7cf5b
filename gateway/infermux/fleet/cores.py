"""Dividing the CPU's cores among the models that are at work on it.

llama.cpp's threads wait for one another by spinning, so with more threads than cores, all crawl.
"""

from collections.abc import Mapping

from infermux.core.devices import CPU
from infermux.core.engine import Model
from infermux.scheduling.state import Instance

# A model that works alone may have been given more threads than there are cores.
_ALL = 512


class Cores:
    def __init__(self, models: Mapping[Instance, Model]) -> None:
        self.count = 1
        self._models = models
        self._working: list[Instance] = []

    def share(self) -> None:
        """Call this whenever a lease begins or ends."""
        working = [i for i in self._models if i.leases and i.kind == CPU]
        if working != self._working:
            self._working = working
            for position, instance in enumerate(working):
                share, spare = divmod(self.count, len(working))
                # A plugin's model need not subclass ours.
                if hint := getattr(self._models[instance], "use_threads", None):
                    hint(max(share + (position < spare), 1) if len(working) > 1 else _ALL)
