"""Everything that a plugin may import: `contract` and `toolkit`. Each name keeps working."""

from typing import TYPE_CHECKING

from infermux.sdk import contract, toolkit

if TYPE_CHECKING:
    from infermux.sdk.contract import *  # noqa: F403
    from infermux.sdk.toolkit import *  # noqa: F403
else:
    # A plugin imports this module, so the names that come from plugins must wait for their use.
    globals().update(
        (name, value)
        for part in (contract, toolkit)
        for name, value in vars(part).items()
        if name in (*part.__all__, "__getattr__")
    )
    __all__ = [*contract.__all__, *toolkit.__all__]
