"""The model to suggest for a machine."""

from collections.abc import Sequence
from importlib import resources

import tomli
from msgspec import Struct

from infermux.config.tables import convert
from infermux.core.devices import CPU, Device
from infermux.core.units import Size

# A card reports a little less than its advertised memory, so this share of a minimum will do.
_TOLERANCE = 0.93
_LARGE_UNIFIED_BYTES = 64 * 2**30


class Recommended(Struct, frozen=True, kw_only=True):
    name: str
    # The minimum card memory and the minimum system memory.
    memory: Size
    ram: Size = Size(0)
    source: str
    file: str
    size: Size


def table() -> list[Recommended]:
    """The rows of recommended.toml, smallest model first."""
    text = (resources.files(__package__) / "recommended.toml").read_text("utf-8")
    return [convert(row, Recommended, "recommended") for row in tomli.loads(text)["models"]]


def recommended(devices: Sequence[Device]) -> Recommended:
    """The largest recommended model that the best card can hold."""
    ram = sum(device.memory for device in devices if device.kind == CPU)
    rooms = [(0, ram), *(_room(card, ram) for card in devices if card.kind != CPU)]
    own, spare = max(rooms)
    fitting = (
        row for row in table() if own >= row.memory * _TOLERANCE and spare >= row.ram * _TOLERANCE
    )
    return list(fitting)[-1]


def _room(card: Device, ram: int) -> tuple[int, int]:
    """The bytes that count as the card's own, and the bytes of RAM that are left beside them."""
    if not card.shared:
        return card.memory, ram
    if card.kind == "metal":
        return card.memory, ram - card.memory
    # A small integrated GPU is limited by its speed, and not by memory. With this much RAM, an
    # NVIDIA or AMD chip is one that was made for models, such as a GB10 or a Strix Halo.
    if card.kind in ("cuda", "rocm", "vulkan") and ram >= _LARGE_UNIFIED_BYTES * _TOLERANCE:
        own = min(card.memory, ram // 2)
        return own, ram - own
    return 0, ram
