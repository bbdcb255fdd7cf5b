"""The recommended models: their short names, and the one to suggest for a machine."""

import difflib
import re
from collections.abc import Iterable, Sequence
from importlib import resources

import tomli
from msgspec import Struct

from infermux.config.tables import convert
from infermux.core.devices import CPU, Device
from infermux.core.errors import did_you_mean
from infermux.core.units import Size
from infermux.weights.formats.gguf_files import quant_of

# A card reports a little less than its advertised memory, so this share of a minimum will do.
_TOLERANCE = 0.93
_LARGE_UNIFIED_BYTES = 64 * 2**30


class Recommended(Struct, frozen=True, kw_only=True):
    name: str
    aliases: tuple[str, ...] = ()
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


def source_of_short_name(name: str) -> str | None:
    """Return the source that a name such as "gpt-oss:20b" or "smollm3:Q8_0" stands for."""
    stem, _, tag = name.rpartition(":")
    if not (stem and (tag.lower() == "latest" or quant_of(tag))):
        stem, tag = name, "latest"
    for row in table():
        if _spelling(stem) in map(_spelling, (row.name, *row.aliases)):
            return (
                row.source if tag.lower() == "latest" else f"{row.source.partition(':')[0]}:{tag}"
            )
    return None


def nearest_names(name: str, others: Iterable[str] = ()) -> str:
    """Return a sentence with the nearest of the short names and `others`, or else with them all."""
    known = {_spelling(one): one for one in (*(row.name for row in table()), *others)}
    if close := difflib.get_close_matches(_spelling(name[:200]), known, n=3, cutoff=0.55):
        return f"Did you mean {' or '.join(repr(known[one]) for one in close)}?"
    return did_you_mean("", known.values())


def _spelling(name: str) -> str:
    """Ollama writes gemma4:e2b for gemma-4-e2b, so only the letters and the numbers count."""
    return re.sub(r"[-_:]", "", name.casefold())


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
