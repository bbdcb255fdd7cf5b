"""The kinds of card that a llama-server program can use."""

from infermux_plugins.llama_builds.cards import KINDS, sees
from infermux_plugins.llama_builds.pins import INSTALL
from infermux_plugins.llama_builds.program import ListedDevices

CARD_KINDS = tuple(KINDS)


def refusal(kind: str, listed: ListedDevices, *, managed: bool) -> str | None:
    """Return why the program cannot use this kind of device. `managed`: infermux installed it."""
    if sees(kind, listed):
        return None
    again = " again, or install the card's Vulkan driver" if managed else ""
    return f"this llama-server sees no {kind} device. Run {INSTALL}{again}."
