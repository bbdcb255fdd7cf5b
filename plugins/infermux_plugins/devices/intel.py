"""Intel GPUs and NPUs, through OpenVINO."""

import os
from pathlib import Path
from typing import Any

import msgspec
import psutil

from infermux.sdk import OS, Device, call_in_child
from infermux_plugins.devices.common import numbered, read


class IntelProbe:
    """Queries OpenVINO only when the kernel's device list changes, since that takes a second."""

    name = "intel"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.notes: list[str] = []
        self._hardware: list[str] = []
        self._devices: list[Device] = []

    def probe(self) -> list[Device]:
        hardware = self._list_hardware()
        if hardware != self._hardware:
            found = call_in_child(openvino_devices) if hardware else []
            self._hardware, self._devices = hardware, msgspec.convert(found, list[Device])
        self.notes = []
        if hardware and hardware != ["dxg"] and not self._devices:
            # This is a note, not an error: llama.cpp can use the GPU through Vulkan without OpenCL.
            self.notes.append(
                "There is an Intel GPU or NPU that OpenVINO does not see. To use it with OpenVINO,"
                " install its driver (intel-opencl-icd for a GPU), join the `render` group, and"
                " restart the gateway."
            )
        return self._devices

    def _list_hardware(self) -> list[str]:
        if OS != "linux":
            # There is no quick device list here, so a fixed one has OpenVINO queried once on
            # Windows.
            return ["dxg"] if OS == "windows" else []
        nodes = (
            *self._root.glob("sys/class/drm/renderD*"),
            *self._root.glob("sys/class/accel/accel*"),
        )
        found = sorted(node.name for node in nodes if read(node / "device/vendor") == "0x8086")
        # WSL2 has one node for all GPUs, whoever made them.
        return found or (["dxg"] if (self._root / "dev/dxg").exists() else [])


def openvino_devices() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return msgspec.to_builtins(describe(openvino.Core()))


def describe(core: Any) -> list[Device]:
    found: dict[str, list[Device]] = {"intel-gpu": [], "npu": []}
    for handle in core.available_devices:
        family = handle.partition(".")[0]
        if family not in ("GPU", "NPU"):
            continue
        supported = core.get_property(handle, "SUPPORTED_PROPERTIES")
        keys = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "DEVICE_TYPE", "DEVICE_PCI_INFO")
        size_key = f"{family}_DEVICE_TOTAL_MEM_SIZE"
        facts = {k: core.get_property(handle, k) for k in (*keys, size_key) if k in supported}
        # The GPU plugin lists every OpenCL device, other makers' too.
        if family == "GPU" and "0x8086" not in str(facts.get("DEVICE_ARCHITECTURE")):
            continue
        pci = facts.get("DEVICE_PCI_INFO")
        address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.{pci.function:x}"
        found["npu" if family == "NPU" else "intel-gpu"].append(
            Device(
                id="intel",
                name=facts.get("FULL_DEVICE_NAME", handle),
                memory=facts.get(size_key) or psutil.virtual_memory().total,
                shared=family == "NPU" or "INTEGRATED" in str(facts.get("DEVICE_TYPE")).upper(),
                pci=None if address == "0000:00:00.0" else address,
                handles={"openvino": handle},
            )
        )
    # Level Zero can be told to number cards by PCI address. With ZE_AFFINITY_MASK set, the cards
    # found are those that the mask names.
    mask = os.environ.get("ZE_AFFINITY_MASK", "").split(",")
    for number, card in enumerate(sorted(found["intel-gpu"], key=lambda card: card.pci or "")):
        card.handles["level-zero"] = "".join(mask[number : number + 1]).strip() or str(number)
    return [device for kind, devices in found.items() for device in numbered(kind, devices)]
