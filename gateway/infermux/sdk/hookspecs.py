"""The hooks that a plugin may implement. They only register, so they must be quick."""

from collections.abc import Iterable

import pluggy

from infermux.core.devices import DeviceProbe
from infermux.core.dialect import Dialect, OperationSpec
from infermux.core.engine import Engine
from infermux.core.web_search import SearchProvider
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.weights.convert.conversion import Converter
from infermux.weights.formats.base import WeightsFormat

hookspec = pluggy.HookspecMarker("infermux")
hookimpl = pluggy.HookimplMarker("infermux")


@hookspec
def infermux_engines() -> Iterable[Engine]:
    """Return the engines that this plugin provides."""
    raise NotImplementedError


@hookspec
def infermux_devices() -> Iterable[DeviceProbe]:
    """Return the device probes that this plugin provides."""
    raise NotImplementedError


@hookspec
def infermux_operations() -> Iterable[OperationSpec]:
    """Return the operations that this plugin adds, each with its routes."""
    raise NotImplementedError


@hookspec
def infermux_dialects() -> Iterable[Dialect]:
    """Return the client APIs that this plugin adds."""
    raise NotImplementedError


@hookspec
def infermux_tool_syntaxes() -> Iterable[type[ToolSyntax]]:
    """Return the tool syntaxes that this plugin adds."""
    raise NotImplementedError


@hookspec
def infermux_formats() -> Iterable[WeightsFormat]:
    """Return the formats of weights that this plugin adds."""
    raise NotImplementedError


@hookspec
def infermux_converters() -> Iterable[Converter]:
    """Return this plugin's converters from safetensors. `Converter` is in `sdk.unstable`."""
    raise NotImplementedError


@hookspec
def infermux_search_providers() -> Iterable[SearchProvider]:
    """Return this plugin's web search providers. `SearchProvider` is in `sdk.unstable`."""
    raise NotImplementedError
