"""Finding plugins, and what they provide."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import pluggy

from infermux import builtin
from infermux.core.devices import DeviceProbe
from infermux.core.dialect import Dialect, Endpoint, OperationSpec
from infermux.core.engine import Engine
from infermux.core.web_search import SearchProvider
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.registry import checks
from infermux.registry.engine_check import check_engine
from infermux.sdk import hookspecs
from infermux.weights.convert.conversion import Converter
from infermux.weights.formats.base import WeightsFormat

GROUP = "infermux"


class Plugins:
    """The built-in and the installed plugins, and any `extra` objects or modules with hooks.

    A plugin that fails is listed in `broken`, none of it is used, and the rest carry on.
    """

    def __init__(self, extra: Iterable[object] = (), *, installed: bool = True) -> None:
        self.engines: dict[str, Engine] = {}
        self.probes: list[DeviceProbe] = []
        self.operations: dict[str, OperationSpec] = {}
        self.dialects: dict[str, Dialect] = {}
        # By path.
        self.endpoints: dict[str, Endpoint] = {}
        self._dialects_by_path: dict[str, Dialect] = {}
        # A later plugin's come first, so that it can claim a template from a built-in syntax.
        self.tool_syntaxes: tuple[type[ToolSyntax], ...] = ()
        # Best first.
        self.formats: list[WeightsFormat] = []
        # By the format that each makes.
        self.converters: dict[str, Converter] = {}
        self.search_providers: dict[str, SearchProvider] = {}
        self.broken: dict[str, str] = {}
        # By engine name: the entry point from which a child process can import the engine.
        self.origins: dict[str, str] = {}
        for plugin in (builtin, *extra):
            origin = plugin.__name__ if isinstance(plugin, ModuleType) else None
            self._add(getattr(plugin, "__name__", type(plugin).__name__), plugin, origin)
        for entry in sorted(entry_points(group=GROUP) if installed else (), key=lambda e: e.name):
            try:
                self._add(entry.name, entry.load(), entry.value)
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = f"{type(error).__name__}: {error}"
        self.formats.sort(key=lambda found: found.rank)

    def dialect_at(self, path: str) -> Dialect | None:
        """Return the dialect that owns `path` or a route above it. An operation's has none."""
        known = (*self.endpoints, *self._dialects_by_path)
        if not (above := [own for own in known if f"{path}/".startswith(f"{own}/")]):
            return None
        return self._dialects_by_path.get(max(above, key=len))

    def probe_notes(self) -> dict[str, list[str]]:
        """Return each probe's optional `notes`, which say why it left some hardware out."""
        found = {probe.name: list(getattr(probe, "notes", ())) for probe in self.probes}
        return {name: notes for name, notes in found.items() if notes}

    def operation_of(self, task: object) -> OperationSpec:
        by_task = {operation.task: operation for operation in self.operations.values()}
        for kind in type(task).__mro__:
            if kind in by_task:
                return by_task[kind]
        raise TypeError(f"no operation takes a {type(task).__name__}")

    def _add(self, name: str, plugin: object, origin: str | None) -> None:
        # With a manager each, one plugin's exception cannot discard another's results.
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(hookspecs)
        manager.register(plugin, name)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError(
                f"the plugin {name} has no hooks; return its engines from a function named "
                "infermux_engines, and mark that with `@sdk.hookimpl`"
            )
        hooks = manager.hook
        engines = _results(hooks.infermux_engines, Engine)
        probes = _results(hooks.infermux_devices)
        operations = _results(hooks.infermux_operations, OperationSpec)
        dialects = _results(hooks.infermux_dialects, Dialect)
        formats = _results(hooks.infermux_formats, WeightsFormat)
        converters = _results(hooks.infermux_converters, Converter)
        providers = _results(hooks.infermux_search_providers, SearchProvider)
        syntaxes = _results(hooks.infermux_tool_syntaxes)
        endpoints = [e for owner in (*dialects, *operations) for e in owner.endpoints]

        for engine in engines:
            check_engine(engine)
            if not engine.device_kinds and engine.hosting != "remote":
                engine.hosting = "remote"
        checks.check_syntaxes(syntaxes)
        checks.check_paths(endpoints, [one for dialect in dialects for one in dialect.resources])
        checks.check_new("an engine", [engine.name for engine in engines], self.engines)
        checks.check_new("an operation", [each.name for each in operations], self.operations)
        checks.check_new("a dialect", [dialect.name for dialect in dialects], self.dialects)
        checks.check_new("a route", [endpoint.path for endpoint in endpoints], self.endpoints)
        known_formats = ["url", *(known.name for known in self.formats)]
        checks.check_new("a format", [each.name for each in formats], known_formats)
        known_syntaxes = [known.name for known in self.tool_syntaxes]
        checks.check_new("a tool syntax", [each.name for each in syntaxes], known_syntaxes)
        checks.check_new("a converter", [each.format for each in converters], self.converters)
        checks.check_new("a search provider", [p.name for p in providers], self.search_providers)
        checks.check_operations(operations, self.operations.values())

        self.engines |= {engine.name: engine for engine in engines}
        self.origins |= {engine.name: origin for engine in engines if origin}
        self.probes += probes
        self.operations |= {operation.name: operation for operation in operations}
        self.dialects |= {dialect.name: dialect for dialect in dialects}
        self._dialects_by_path |= {e.path: each for each in dialects for e in each.endpoints}
        self._dialects_by_path |= {each.root: each for each in dialects if each.root}
        self.endpoints |= {endpoint.path: endpoint for endpoint in endpoints}
        self.tool_syntaxes = (*syntaxes, *self.tool_syntaxes)
        self.formats += formats
        self.converters |= {converter.format: converter for converter in converters}
        self.search_providers |= {provider.name: provider for provider in providers}


def _results(hook: pluggy.HookCaller, kind: type = object) -> list[Any]:
    found = [item for result in hook() for item in result]
    if not all(isinstance(item, kind) for item in found):
        raise TypeError(f"its {hook.name} must return instances of sdk.{kind.__name__}")
    return found
