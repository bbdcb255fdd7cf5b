"""Helpers for the probes: reading /proc and /sys, and applying visibility masks."""

import errno
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from infermux.sdk import Device


def read(path: Path) -> str:
    """Read a /proc or /sys file. A missing or unreadable one gives an empty string."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return ""


def read_int(path: Path) -> int | None:
    text = read(path)
    return int(text) if text.isdecimal() else None


def read_sensor(folder: Path, pattern: str, unit: int) -> float | None:
    """Read the first sensor file that matches `pattern`, and divide its value by `unit`."""
    values = (read_int(path) for path in sorted(folder.glob(pattern)))
    return next((value / unit for value in values if value is not None), None)


def read_pairs(path: Path) -> dict[str, str]:
    """Read a file of "key value" lines."""
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): words[1] for words in lines if len(words) > 1}


def is_suspended(device: Path) -> bool:
    """Whether the kernel has powered down the device with this sysfs folder."""
    return read(device / "power/runtime_status") == "suspended"


def _apply_mask(devices: Sequence[Device], mask: str | None) -> list[Device]:
    """Return the devices that a variable such as CUDA_VISIBLE_DEVICES selects, in its order.

    An entry is an index or a UUID prefix. The list ends at the first entry that matches nothing.
    """
    if mask is None:
        return list(devices)
    visible: list[Device] = []
    for entry in (entry.strip() for entry in mask.split(",")):
        if entry.isdecimal():
            found = devices[int(entry) : int(entry) + 1]
        else:
            found = [
                d for d in devices if entry and (d.uuid or "").lower().startswith(entry.lower())
            ]
        if len(found) != 1 or found[0] in visible:
            break
        visible.append(found[0])
    return visible


def numbered(kind: str, devices: Iterable[Device]) -> list[Device]:
    return [structs.replace(device, id=f"{kind}:{index}") for index, device in enumerate(devices)]


class StickyMask:
    """Remembers which cards the masks first chose, since indices shift if a card disappears."""

    def __init__(self) -> None:
        self._chosen: list[str | None] | None = None

    def apply(self, devices: Sequence[Device], *masks: str | None) -> list[Device]:
        if all(mask is None for mask in masks) or not devices:
            return list(devices)
        if self._chosen is None:
            visible = list(devices)
            for mask in masks:
                visible = _apply_mask(visible, mask)
            self._chosen = [device.uuid or device.pci for device in visible]
        return [d for chosen in self._chosen for d in devices if (d.uuid or d.pci) == chosen]
