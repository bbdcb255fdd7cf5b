"""The one command that would put an idle card to work."""

import contextlib
from typing import NamedTuple

from infermux.core.builds import installation
from infermux.core.devices import CPU
from infermux.core.errors import InfermuxError
from infermux.fleet.inventory import Inventory


class Advice(NamedTuple):
    engine: str
    devices: list[str]

    def __str__(self) -> str:
        return (
            f"No installed engine can use {' or '.join(self.devices)}. "
            f"Run `infermux engines install {self.engine}`."
        )


def for_idle_cards(inventory: Inventory) -> Advice | None:
    """Of the builds that are not installed, the smallest among those that serve most cards."""
    # Not those that run only someone's own server, or a model that was compiled for them.
    plugins = inventory.plugins
    common = {each.name for each in plugins.formats if not each.is_compiled}
    engines = {
        name: engine
        for name, engine in plugins.engines.items()
        if common.intersection(engine.formats) and not engine.last_resort
    }
    idle = [
        known.device
        for name, known in inventory.known.items()
        if name != CPU and known.enabled and engines.keys().isdisjoint(inventory.engines_for(name))
    ]
    offers = []
    for engine in engines.values() if idle else ():
        if engine.is_installable:
            with contextlib.suppress(InfermuxError):
                build = engine.builds(inventory.devices())[0]
                served = [device.id for device in idle if device.kind in build.kinds]
                present = installation(build.engine)
                if served and not (present and present.build.has_same_files(build)):
                    # Of two engines that share a build, the one that will serve is named.
                    is_server = engine.hosting == "server"
                    offers.append(
                        (-len(served), build.size, is_server, Advice(engine.name, served))
                    )
    return min(offers)[-1] if offers else None
