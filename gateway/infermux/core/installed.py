"""The installed plugins, for the sdk's functions that may be called with no gateway at hand."""

import functools
import pkgutil
from typing import Any


@functools.cache
def installed_plugins() -> Any:
    """A `Plugins`. It is found by name, as plugins are, since they import the layers that ask."""
    return pkgutil.resolve_name("infermux.registry:Plugins")()
