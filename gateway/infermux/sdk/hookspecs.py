"""The hooks that a plugin may implement. They only register, so they must be quick."""

from collections.abc import Iterable

import pluggy

from infermux.core.devices import DeviceProbe
from infermux.core.engine import Engine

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
