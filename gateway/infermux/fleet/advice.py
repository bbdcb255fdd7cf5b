"""Suggesting which engine to install."""

import contextlib
from typing import NamedTuple

from infermux.core.builds import installation
from infermux.core.devices import CPU
from infermux.core.errors import InfermuxError
from infermux.fleet.inventory import Inventory


class InstallAdvice(NamedTuple):
    engine: str
    reason: str
    # The devices that the engine would put to work.
    devices: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.reason} Run `infermux engines install {self.engine}`."


def for_idle_cards(inventory: Inventory) -> InstallAdvice | None:
    """Suggest the build that would use the most idle cards. Among equals, suggest the smallest."""
    # Only general engines count: not those for a user's own server, or for compiled models.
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
                    # Of two engines that share a build, name the one that will serve.
                    is_server = engine.hosting == "server"
                    reason = f"No installed engine can use {' or '.join(served)}."
                    advice = InstallAdvice(engine.name, reason, tuple(served))
                    offers.append((-len(served), build.size, is_server, advice))
    return min(offers)[-1] if offers else None
