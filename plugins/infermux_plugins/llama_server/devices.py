"""Which of our devices each of llama-server's is. It lists them by name, with no address."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from infermux.sdk import Device, InvalidModel, output_of

# For each kind: its maker's backend, and how the maker is named in Vulkan's descriptions.
_KINDS = {
    "cuda": ("CUDA", "nvidia"),
    "rocm": ("ROCm", "amd|radeon"),
    "metal": ("MTL|Metal", "apple"),
    "intel-gpu": ("SYCL", "intel"),
}
CARD_KINDS = tuple(_KINDS)
_LINE = re.compile(r"^ +(\w+): (.*) \(\d+ MiB, \d+ MiB free\)$", re.MULTILINE)
# Descriptions, by the name that --device takes.
Listed = dict[str, str]


class DeviceList:
    """Asks a program once for each environment, and again if it is replaced."""

    def __init__(self) -> None:
        self._known: dict[object, Listed] = {}

    async def of(self, program: Sequence[str], env: Mapping[str, str]) -> Listed:
        def ask() -> Listed:
            key = tuple(program), tuple(env.items()), Path(program[0]).stat().st_mtime_ns
            if key not in self._known:
                self._known[key] = dict(_LINE.findall(output_of([*program, "--list-devices"], env)))
            return self._known[key]

        return await asyncio.to_thread(ask)


def _native(kind: str, listed: Listed) -> list[str]:
    return [name for name in listed if re.match(_KINDS[kind][0], name)]


def _vulkan(kind: str, listed: Listed) -> list[str]:
    maker = re.compile(_KINDS[kind][1], re.IGNORECASE)
    return [name for name in listed if name.startswith("Vulkan") and maker.search(listed[name])]


def refusal(kind: str, listed: Listed) -> str | None:
    if _native(kind, listed) or _vulkan(kind, listed):
        return None
    backend = _KINDS[kind][0].rpartition("|")[2]
    return f"this llama-server sees no {kind} device. Install its {backend} or Vulkan build."


def names_for(
    cards: Sequence[Device], listed: Listed | None, given: Mapping[str, str]
) -> list[str]:
    """The names for --device. `listed` is what it sees under the masks for these cards."""
    if all(card.id in given for card in cards):
        return [given[card.id] for card in cards]
    if listed is None:
        return []
    if len(native := _native(cards[0].kind, listed)) == len(cards):
        return native
    # No mask applies to Vulkan, so only a card that cannot be mistaken for another is safe.
    names = []
    for card in cards:
        same = _vulkan(card.kind, listed)
        alike = [name for name in same if listed[name].startswith(card.name) and card.name]
        if len(found := same if len(same) == 1 else alike) != 1 or found[0] in names:
            raise InvalidModel(
                f"It is not clear which of its devices ({', '.join(listed)}) is {card.id}.",
                f'Set `options.device_names`, as in {{ "{card.id}" = "Vulkan0" }}.',
            )
        names += found
    return names
