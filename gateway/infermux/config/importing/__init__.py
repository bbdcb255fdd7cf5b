"""Other programs' settings, as our config."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Imported:
    """Values are as a config must write them."""

    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    # What could not be carried over, each with what to do.
    left: list[str] = field(default_factory=list)
