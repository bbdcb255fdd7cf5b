"""Finding plugins, and what they provide."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any, get_args

import pluggy

from infermux import builtin
from infermux.core.devices import DeviceProbe
from infermux.core.dialect import Dialect, Endpoint, OperationSpec
from infermux.core.engine import Engine, Sleeper
from infermux.core.installed import installed_plugins
from infermux.core.operations import Operation, Task
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.runtime.process.server import ServerModel
from infermux.sdk import hookspecs
from infermux.weights.formats.base import WeightsFormat

GROUP = "infermux"
# What an engine had to have in the first release. Later members have defaults.
_ENGINE_MEMBERS = (
    *("name", "formats", "last_resort", "options", "device_kinds", "libraries"),
    *("unavailable", "refuses", "inspect", "open"),
)
_PATH = re.compile(r"(/\w[\w.:-]*)+", re.ASCII)
# Access control treats most of these apart, and asks for no key at some.
_OWN_PATHS = re.compile(
    r"/admin.*|/(ui|health|ready|metrics|schema|upstream|v1/models)(/.*)?"
    r"|/api/(version|tags|ps|show|pull|create|copy|delete|blobs)"
)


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
        self.broken: dict[str, str] = {}
        # What another process can import to get an engine, by engine.
        self.origins: dict[str, str] = {}
        for plugin in (builtin, *extra):
            origin = plugin.__name__ if isinstance(plugin, ModuleType) else None
            self._add(getattr(plugin, "__name__", type(plugin).__name__), plugin, origin)
        for entry in sorted(entry_points(group=GROUP) if installed else (), key=lambda e: e.name):
            try:
                self._add(entry.name, entry.load(), entry.value)
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = f"{type(error).__name__}: {error}"
        if not installed:
            self._borrow_formats()
        self.formats.sort(key=lambda found: found.rank)

    def dialect_at(self, path: str) -> Dialect | None:
        """Whose route this is, or lies below. An operation's own routes have no dialect."""
        known = (*self.endpoints, *self._dialects_by_path)
        if not (above := [own for own in known if f"{path}/".startswith(f"{own}/")]):
            return None
        return self._dialects_by_path.get(max(above, key=len))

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
        hooks = manager.hook
        engines, probes = _all(hooks.infermux_engines), _all(hooks.infermux_devices)
        operations = _all(hooks.infermux_operations, OperationSpec)
        dialects = _all(hooks.infermux_dialects, Dialect)
        formats = _all(hooks.infermux_formats, WeightsFormat)
        syntaxes = _all(hooks.infermux_tool_syntaxes)
        endpoints = [e for owner in (*dialects, *operations) for e in owner.endpoints]

        _check_members(engines, syntaxes, operations, endpoints)
        _check_new("an engine", [engine.name for engine in engines], self.engines)
        _check_new("an operation", [each.name for each in operations], self.operations)
        _check_new("a dialect", [dialect.name for dialect in dialects], self.dialects)
        _check_new("a route", [endpoint.path for endpoint in endpoints], self.endpoints)
        for path in (one.path for each in dialects for one in each.resources):
            if _OWN_PATHS.fullmatch(path) or not _PATH.fullmatch(path.replace("/{id}", "/id", 1)):
                raise ValueError(
                    f"{path!r} is not a plain path with an {{id}}, or is the gateway's"
                )
        _check_new("a format", [f.name for f in formats], ["url", *(f.name for f in self.formats)])
        _check_new(
            "a tool syntax", [s.name for s in syntaxes], [s.name for s in self.tool_syntaxes]
        )
        tasks = [each.task for each in (*self.operations.values(), *operations)]
        if len(set(tasks)) < len(tasks):
            raise ValueError("two operations take the same type of task; give each its own")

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

    def _borrow_formats(self) -> None:
        """An engine that runs alone may still read a format that another plugin brings."""
        lacking = {name for engine in self.engines.values() for name in engine.formats}
        if lacking := lacking - {"url", *(found.name for found in self.formats)}:
            self.formats += [f for f in installed_plugins().formats if f.name in lacking]


def _all(hook: pluggy.HookCaller, kind: type = object) -> list[Any]:
    found = [item for result in hook() for item in result]
    if not all(isinstance(item, kind) for item in found):
        raise TypeError(f"its {hook.name} must return instances of sdk.{kind.__name__}")
    return found


def _check_members(
    engines: list[Any],
    syntaxes: list[Any],
    operations: list[OperationSpec],
    endpoints: list[Endpoint],
) -> None:
    for engine in engines:
        for attribute in _ENGINE_MEMBERS:
            if not hasattr(engine, attribute):
                raise TypeError(f"its engine has no `{attribute}`; subclass sdk.Engine")
    if not all(isinstance(s, type) and issubclass(s, ToolSyntax) for s in syntaxes):
        raise TypeError("its infermux_tool_syntaxes must return subclasses of sdk.ToolSyntax")
    for row in (row for syntax in syntaxes for row in syntax.signs):
        # Every model's template is tried against these.
        if isinstance(row, str) or not [re.compile(sign) for sign in row]:
            raise TypeError('`signs` must be rows of patterns, as in (("<call>",),)')
    for each in (each for each in operations if each.name not in get_args(Operation)):
        if (
            not each.name.isidentifier()
            or hasattr(Sleeper, each.name)
            or hasattr(ServerModel, each.name)
        ):
            raise ValueError(
                f"a model cannot have a method for {each.name!r}; rename the operation"
            )
        if not issubclass(each.task, Task):
            raise TypeError(f"the task of {each.name!r} must be a subclass of sdk.Task")
    for path in (endpoint.path for endpoint in endpoints):
        if not _PATH.fullmatch(path) or _OWN_PATHS.fullmatch(path):
            raise ValueError(f"{path!r} is not a plain path, or is the gateway's own; use another")


def _check_new(kind: str, names: Iterable[str], taken: Collection[str]) -> None:
    for name, count in Counter(names).items():
        if not name:
            raise ValueError(f"it has {kind} with no name")
        if name in taken or count > 1:
            owner = "another plugin" if name in taken else "it"
            raise ValueError(f"{owner} already has {kind} named {name!r}")
