"""Finding plugins, and what they provide."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import pluggy

from infermux.core.devices import DeviceProbe
from infermux.core.engine import Engine
from infermux.sdk import hookspecs

GROUP = "infermux"
_ENGINE_MEMBERS = ("name", *(name for name in vars(Engine) if not name.startswith("_")))


class Plugins:
    """The installed plugins, and any `extra` objects or modules with hooks.

    A plugin that fails is listed in `broken`, and the rest carry on.
    """

    def __init__(self, extra: Iterable[object] = (), *, installed: bool = True) -> None:
        self.engines: dict[str, Engine] = {}
        self.probes: list[DeviceProbe] = []
        self.broken: dict[str, str] = {}
        # What another process can import to get an engine, by engine.
        self.origins: dict[str, str] = {}
        for plugin in extra:
            origin = plugin.__name__ if isinstance(plugin, ModuleType) else None
            self._add(getattr(plugin, "__name__", type(plugin).__name__), plugin, origin)
        for entry in sorted(entry_points(group=GROUP) if installed else (), key=lambda e: e.name):
            try:
                self._add(entry.name, entry.load(), entry.value)
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = f"{type(error).__name__}: {error}"

    def _add(self, name: str, plugin: object, origin: str | None) -> None:
        # With a manager each, one plugin's exception cannot discard another's results.
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(hookspecs)
        manager.register(plugin, name)
        manager.check_pending()
        engines: list[Engine] = _flatten(manager.hook.infermux_engines())
        for engine in engines:
            for attribute in _ENGINE_MEMBERS:
                if not hasattr(engine, attribute):
                    raise TypeError(f"its engine has no `{attribute}`; subclass sdk.Engine")
            if engine.name in self.engines:
                raise ValueError(f"another plugin already has an engine named {engine.name!r}")
        self.probes += _flatten(manager.hook.infermux_devices())
        self.engines |= {engine.name: engine for engine in engines}
        self.origins |= {engine.name: origin for engine in engines if origin}


def _flatten(results: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for result in results for item in result]
