"""Which of our devices each of llama-server's is."""

import re
from collections.abc import Mapping, Sequence

from infermux.sdk import Device, InvalidModel
from infermux_plugins.llama_server.program import Listed

# For each kind: its maker's backend, and how the maker is named in Vulkan's descriptions.
_KINDS = {
    "cuda": ("CUDA", "nvidia"),
    "rocm": ("ROCm", "amd|radeon"),
    "metal": ("MTL|Metal", "apple"),
    "intel-gpu": ("SYCL", "intel"),
    "vulkan": ("Vulkan", ""),
}
CARD_KINDS = tuple(_KINDS)


def _native(kind: str, listed: Listed) -> list[str]:
    return [name for name in listed if kind != "vulkan" and re.match(_KINDS[kind][0], name)]


def _vulkan(kind: str, listed: Listed) -> list[str]:
    maker = re.compile(_KINDS[kind][1], re.IGNORECASE)
    return [name for name in listed if name.startswith("Vulkan") and maker.search(listed[name])]


def refusal(kind: str, listed: Listed, *, managed: bool) -> str | None:
    """`managed` is for the program that infermux installed."""
    if _native(kind, listed) or _vulkan(kind, listed):
        return None
    remedy = "Run `infermux engines install llama-server`"
    if managed:
        remedy += " again, or install the card's Vulkan driver"
    return f"this llama-server sees no {kind} device. {remedy}."


def needs_addresses(cards: Sequence[Device], listed: Listed) -> bool:
    """No mask of a maker's applies to Vulkan, so its cards are told apart by their addresses."""
    kind = cards[0].kind
    return len(_native(kind, listed)) != len(cards) and len(_vulkan(kind, listed)) > 1


def names_for(
    cards: Sequence[Device],
    listed: Listed | None,
    given: Mapping[str, str],
    addresses: Mapping[str, str],
) -> list[str]:
    """The names for --device. `listed` is what it sees under the masks for these cards."""
    if all(card.id in given for card in cards):
        return [given[card.id] for card in cards]
    if listed is None:
        return []
    if len(native := _native(cards[0].kind, listed)) == len(cards):
        return native
    names = []
    for card in cards:
        same = _vulkan(card.kind, listed)
        unplaced = [name for name in same if not (card.pci and name in addresses)]
        alike = [name for name in unplaced if listed[name].startswith(card.name) and card.name]
        found = (
            [name for name in same if card.pci and addresses.get(name) == card.pci]
            or [name for name in same if name == card.handles.get("ggml")]
            or (unplaced if len(unplaced) == 1 else alike)
        )
        # Two drivers may offer one card, and then either will do.
        if not found or found[0] in names or (len(found) > 1 and found is alike):
            raise InvalidModel(
                f"It is not clear which of its devices ({', '.join(listed)}) is {card.id}.",
                f'Set `options.device_names`, as in {{ "{card.id}" = "Vulkan0" }}.',
            )
        names.append(found[0])
    return names
