"""Matching the devices that llama-server lists to infermux's cards."""

import re
from collections.abc import Mapping, Sequence

from infermux.sdk import Device, InvalidModel
from infermux_plugins.llama_builds.program import ListedDevices

# For each kind, two regexes: the vendor backend's device names, and the vendor's name in Vulkan's
# descriptions.
KINDS = {
    "cuda": ("CUDA", "nvidia"),
    "rocm": ("ROCm", "amd|radeon"),
    "metal": ("MTL|Metal", "apple"),
    "intel-gpu": ("SYCL", "intel"),
    "vulkan": ("Vulkan", ""),
}


def native_names(kind: str, listed: ListedDevices) -> list[str]:
    return [name for name in listed if kind != "vulkan" and re.match(KINDS[kind][0], name)]


def vulkan_names(kind: str, listed: ListedDevices) -> list[str]:
    maker = re.compile(KINDS[kind][1], re.IGNORECASE)
    return [name for name in listed if name.startswith("Vulkan") and maker.search(listed[name])]


def sees(kind: str, listed: ListedDevices) -> bool:
    return bool(native_names(kind, listed) or vulkan_names(kind, listed))


def seen_kinds(devices: Sequence[Device], listed: ListedDevices) -> tuple[str, ...]:
    present = {device.kind for device in devices}
    return tuple(kind for kind in KINDS if kind in present and sees(kind, listed))


def needs_addresses(cards: Sequence[Device], listed: ListedDevices) -> bool:
    """Whether cards must be told apart by PCI address, since Vulkan ignores vendors' masks."""
    kind = cards[0].kind
    return len(native_names(kind, listed)) != len(cards) and len(vulkan_names(kind, listed)) > 1


def device_names(
    cards: Sequence[Device],
    listed: ListedDevices | None,
    given: Mapping[str, str],
    addresses: Mapping[str, str],
) -> list[str]:
    """Return the names for --device. `listed` is what the server sees with these cards' masks."""
    if all(card.id in given for card in cards):
        return [given[card.id] for card in cards]
    if listed is None:
        return []
    if len(native := native_names(cards[0].kind, listed)) == len(cards):
        return native
    names = []
    for card in cards:
        same = vulkan_names(card.kind, listed)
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
