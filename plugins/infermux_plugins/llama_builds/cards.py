"""Matching the devices that llama-server lists to infermux's kinds of card."""

import re
from collections.abc import Sequence

from infermux.sdk import Device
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
