"""The installed plugins, for the sdk's functions that may be called with no gateway at hand."""

import functools
import pkgutil
from typing import Any


@functools.cache
def installed_plugins() -> Any:
    """Return a `Plugins`. It is imported by name, since its layer is above those of the callers."""
    return pkgutil.resolve_name("infermux.registry:Plugins")()
