"""The model to suggest for a machine."""

from collections.abc import Sequence
from importlib import resources

import tomli
from msgspec import Struct

from infermux.config.tables import convert
from infermux.core.devices import CPU, Device
from infermux.core.units import Size

# A card has a little less than it is sold with.
_NEARLY = 0.93


class Recommended(Struct, frozen=True, kw_only=True):
    name: str
    # The least that the card, and the system, must have.
    memory: Size
    ram: Size = Size(0)
    source: str
    file: str
    size: Size


def table() -> list[Recommended]:
    """Smallest first."""
    text = (resources.files(__package__) / "recommended.toml").read_text("utf-8")
    return [convert(row, Recommended, "recommended") for row in tomli.loads(text)["models"]]


def recommended(devices: Sequence[Device]) -> Recommended:
    """An integrated GPU counts as no card, since memory is not what limits it. A Mac's does."""
    ram = sum(device.memory for device in devices if device.kind == CPU)
    cards = [d for d in devices if d.kind != CPU and (not d.shared or d.kind == "metal")]
    card = max(cards, key=lambda device: device.memory, default=None)
    own, spare = (card.memory, ram - card.memory * card.shared) if card else (0, ram)
    return [row for row in table() if own >= row.memory * _NEARLY and spare >= row.ram * _NEARLY][
        -1
    ]
