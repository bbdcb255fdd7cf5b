"""Converts other programs' settings to an infermux config."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Imported:
    """The converted tables. Values are ready to write, so a `${...}` in one is a variable."""

    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    # The settings that could not be converted, each with advice if there is any.
    left: list[str] = field(default_factory=list)
