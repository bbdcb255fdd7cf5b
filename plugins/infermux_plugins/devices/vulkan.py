"""Cards that only Vulkan sees: AMD's on Windows and WSL2, Intel's with no OpenCL, and others'."""

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from infermux.sdk import OS, Device, call_in_child
from infermux_plugins.devices.common import numbered, read

_LIBRARY = "vulkan-1.dll" if OS == "windows" else "libvulkan.so.1"
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086
_INTEGRATED, _DISCRETE = 1, 2
# llama.cpp's mask, which also lets it use a device that is not a GPU.
_MASK = "GGML_VK_VISIBLE_DEVICES"
_APPLICATION_INFO, _INSTANCE_INFO, _PROPERTIES_2, _PCI_BUS_INFO = 0, 1, 1000059001, 1000212000
_VERSION_1_2, _MOST_DEVICES = 1 << 22 | 2 << 12, 64
_WSL = (
    "WSL2 offers a GPU that no probe sees. For AMD's, install Mesa's Vulkan driver (dzn); or, for a"
    ' ROCm build of an engine, give [devices."rocm:0"] `assume_present = true` and its `memory`.'
)


class Adapter(NamedTuple):
    name: str
    vendor: int
    type: int
    memory: int
    pci: str | None


class VulkanProbe:
    """Asking takes a process, so it asks once, and only where another probe may have missed one."""

    name = "vulkan"

    def __init__(self, root: Path = Path("/"), system: str = OS) -> None:
        self._root, self._windows = root, system == "windows"
        self.notes: list[str] = []
        self._adapters: list[Adapter] | None = None

    def probe(self) -> list[Device]:
        vendors = {read(n / "device/vendor") for n in self._root.glob("sys/class/drm/renderD*")}
        mask, wsl = os.environ.get(_MASK), (self._root / "dev/dxg").exists()
        if not (mask or wsl or self._windows or vendors - {hex(_NVIDIA), hex(_AMD)}):
            return []
        if self._adapters is None:
            self._adapters = [Adapter(*facts) for facts in call_in_child(adapters)]
        # Under WSL2 every card is behind one file, and NVIDIA's and Intel's bring a library.
        others = ("usr/lib/wsl/lib/libnvidia-ml.so*", "etc/OpenCL/vendors/intel*.icd")
        explained = any(any(self._root.glob(pattern)) for pattern in others)
        devices = list(
            numbered("vulkan", list(described(self._adapters, mask, windows=self._windows)))
        )
        self.notes = [_WSL] * bool(wsl and not (devices or explained))
        return devices


def described(found: list[Adapter], mask: str | None, *, windows: bool = False) -> Iterator[Device]:
    """Those that are not another probe's to show or hide. One that it does show is merged."""
    if mask is None:
        found = [adapter for adapter in found if adapter.type in (_INTEGRATED, _DISCRETE)]
    else:
        numbers = (int(word) for word in mask.replace(",", " ").split() if word.isdecimal())
        found = [found[number] for number in numbers if number < len(found)]
    for position, adapter in enumerate(found):
        if not {
            _NVIDIA: True,
            # On Windows AMD's have no other probe, and Intel's driver always serves OpenVINO.
            _AMD: adapter.pci and not windows,
            _INTEL: windows or not adapter.pci or "ZE_AFFINITY_MASK" in os.environ,
        }.get(adapter.vendor):
            yield Device(
                id="vulkan",
                name=adapter.name,
                memory=adapter.memory,
                shared=adapter.type == _INTEGRATED,
                pci=adapter.pci,
                # Only with a mask does llama.cpp number them as we do.
                handles={"ggml": f"Vulkan{position}"} if mask else {},
            )


def adapters() -> list[Adapter]:
    try:
        vulkan = ctypes.CDLL(_LIBRARY)
    except OSError:
        return []
    application = _record("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_2)
    wanted = _record("IPIPIPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MOST_DEVICES)
    handles = (ctypes.c_void_p * _MOST_DEVICES)()
    if vulkan.vkCreateInstance(wanted, None, ctypes.byref(instance)):
        return []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles):
        return []
    return [_adapter(vulkan, ctypes.c_void_p(handle)) for handle in handles[: count.value]]


def _adapter(vulkan: Any, handle: ctypes.c_void_p) -> Adapter:
    # A driver that knows no address leaves this as it is.
    bus = _record("IP4i", _PCI_BUS_INFO, 0, -1, 0, 0, 0)
    properties, memory = _record("IP", _PROPERTIES_2, ctypes.addressof(bus)), _record("")
    vulkan.vkGetPhysicalDeviceProperties2(handle, properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    *_, vendor, _, kind, name = struct.unpack_from("IP5I256s", properties)
    domain, *place = struct.unpack_from("IP4i", bus)[2:]
    pci = "{:04x}:{:02x}:{:02x}.{:x}".format(domain, *place) if domain >= 0 and any(place) else None
    # After the memory types: the number of heaps, and each one's size and whether it is the card's.
    (count,) = struct.unpack_from("I", memory, 260)
    heaps = struct.iter_unpack("QI4x", memory[264 : 264 + 16 * count])
    size = max((size for size, flags in heaps if flags & 1), default=0)
    return Adapter(name.partition(b"\0")[0].decode(errors="replace"), vendor, kind, size, pci)


def _record(layout: str, *fields: int) -> Any:
    """The start of a C structure, with room for the rest."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)
