"""The stable names that a plugin may import: all of `contract` and of `toolkit`."""

from infermux.sdk import contract, toolkit
from infermux.sdk.contract import *  # noqa: F403
from infermux.sdk.toolkit import *  # noqa: F403

__all__ = [*contract.__all__, *toolkit.__all__]
