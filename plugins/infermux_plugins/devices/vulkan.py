"""GPUs that only Vulkan sees: AMD on Windows and WSL2, Intel without OpenCL, other vendors."""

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
_MASK_VARIABLE = "GGML_VK_VISIBLE_DEVICES"
# VkStructureType values.
_APPLICATION_INFO, _INSTANCE_INFO, _PROPERTIES_2, _PCI_BUS_INFO = 0, 1, 1000059001, 1000212000
_VERSION_1_2 = 1 << 22 | 2 << 12
_MAX_DEVICES = 64
_WSL_NOTE = (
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
    """Queries Vulkan once, in a child process, and only if other probes may have missed a GPU."""

    name = "vulkan"

    def __init__(self, root: Path = Path("/"), system: str = OS) -> None:
        self._root, self._windows = root, system == "windows"
        self.notes: list[str] = []
        self._adapters: list[Adapter] | None = None

    def probe(self) -> list[Device]:
        vendors = {read(n / "device/vendor") for n in self._root.glob("sys/class/drm/renderD*")}
        mask, wsl = os.environ.get(_MASK_VARIABLE), (self._root / "dev/dxg").exists()
        if not (mask or wsl or self._windows or vendors - {hex(_NVIDIA), hex(_AMD)}):
            return []
        if self._adapters is None:
            self._adapters = [Adapter(*facts) for facts in call_in_child(adapters)]
        # Under WSL2 all GPUs share /dev/dxg. These files show that one is NVIDIA's or Intel's.
        others = ("usr/lib/wsl/lib/libnvidia-ml.so*", "etc/OpenCL/vendors/intel*.icd")
        has_vendor_library = any(any(self._root.glob(pattern)) for pattern in others)
        devices = numbered("vulkan", unclaimed_devices(self._adapters, mask, windows=self._windows))
        self.notes = [_WSL_NOTE] if wsl and not (devices or has_vendor_library) else []
        return devices


def unclaimed_devices(
    found: list[Adapter], mask: str | None, *, windows: bool = False
) -> Iterator[Device]:
    """Yield the adapters that no other probe is responsible for showing or hiding.

    If another probe does report one of these, the gateway merges the two devices.
    """
    if mask is None:
        found = [adapter for adapter in found if adapter.type in (_INTEGRATED, _DISCRETE)]
    else:
        numbers = (int(word) for word in mask.replace(",", " ").split() if word.isdecimal())
        found = [found[number] for number in numbers if number < len(found)]
    for position, adapter in enumerate(found):
        if not _belongs_to_another_probe(adapter, windows=windows):
            yield Device(
                id="vulkan",
                name=adapter.name,
                memory=adapter.memory,
                shared=adapter.type == _INTEGRATED,
                pci=adapter.pci,
                # llama.cpp numbers the devices as we do only when the mask is set.
                handles={"ggml": f"Vulkan{position}"} if mask else {},
            )


def _belongs_to_another_probe(adapter: Adapter, *, windows: bool) -> bool:
    # On Windows, AMD's GPUs have no other probe, and Intel's driver always supports OpenVINO.
    if adapter.vendor == _AMD:
        return bool(adapter.pci) and not windows
    if adapter.vendor == _INTEL:
        return windows or not adapter.pci or "ZE_AFFINITY_MASK" in os.environ
    return adapter.vendor == _NVIDIA


def adapters() -> list[Adapter]:
    try:
        vulkan = ctypes.CDLL(_LIBRARY)
    except OSError:
        return []
    application = _c_struct("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_2)
    create_info = _c_struct(
        "IPIPIPIP", _INSTANCE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0
    )
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MAX_DEVICES)
    handles = (ctypes.c_void_p * _MAX_DEVICES)()
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles):
        return []
    return [_adapter(vulkan, ctypes.c_void_p(handle)) for handle in handles[: count.value]]


def _adapter(vulkan: Any, handle: ctypes.c_void_p) -> Adapter:
    # A driver that does not know the PCI address leaves the domain at -1.
    bus = _c_struct("IP4i", _PCI_BUS_INFO, 0, -1, 0, 0, 0)
    properties, memory = _c_struct("IP", _PROPERTIES_2, ctypes.addressof(bus)), _c_struct("")
    vulkan.vkGetPhysicalDeviceProperties2(handle, properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    *_, vendor, _, kind, name = struct.unpack_from("IP5I256s", properties)
    domain, *place = struct.unpack_from("IP4i", bus)[2:]
    pci = "{:04x}:{:02x}:{:02x}.{:x}".format(domain, *place) if domain >= 0 and any(place) else None
    # The heap count follows the memory types. Each heap has a size and flags (1 is device-local).
    (count,) = struct.unpack_from("I", memory, 260)
    heaps = struct.iter_unpack("QI4x", memory[264 : 264 + 16 * count])
    size = max((size for size, flags in heaps if flags & 1), default=0)
    return Adapter(name.partition(b"\0")[0].decode(errors="replace"), vendor, kind, size, pci)


def _c_struct(layout: str, *fields: int) -> Any:
    """Pack the first fields of a C struct into a buffer that has room for the rest."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)
