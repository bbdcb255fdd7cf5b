"""What several probes need."""

import errno
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from msgspec import structs

from infermux.sdk import Device


def read(path: Path) -> str:
    """A /proc or /sys file, or nothing if it is absent or the kernel won't read it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return ""


def number(path: Path) -> int | None:
    text = read(path)
    return int(text) if text.isdecimal() else None


def scaled(folder: Path, pattern: str, unit: int) -> float | None:
    """The first sensor that matches, divided by `unit`."""
    values = (number(path) for path in sorted(folder.glob(pattern)))
    return next((value / unit for value in values if value is not None), None)


def pairs(path: Path) -> dict[str, str]:
    """A file of "key value" lines."""
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): words[1] for words in lines if len(words) > 1}


def is_suspended(device: Path) -> bool:
    """Whether the kernel has powered down the device with this sysfs folder."""
    return read(device / "power/runtime_status") == "suspended"


def our_processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def masked(devices: Sequence[Device], mask: str | None) -> list[Device]:
    """The devices that a variable such as CUDA_VISIBLE_DEVICES leaves, in its order.

    An entry is an index or the start of a UUID. The list ends at the first that matches nothing.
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


def numbered(kind: str, devices: Sequence[Device]) -> Iterator[Device]:
    for index, device in enumerate(devices):
        yield structs.replace(device, id=f"{kind}:{index}")


class Mask:
    """Applies masks once. Their indices would pick other cards after one had vanished."""

    def __init__(self) -> None:
        self._chosen: list[str | None] | None = None

    def apply(self, devices: Sequence[Device], *masks: str | None) -> list[Device]:
        if all(mask is None for mask in masks) or not devices:
            return list(devices)
        if self._chosen is None:
            visible = list(devices)
            for mask in masks:
                visible = masked(visible, mask)
            self._chosen = [device.uuid or device.pci for device in visible]
        return [d for chosen in self._chosen for d in devices if (d.uuid or d.pci) == chosen]
