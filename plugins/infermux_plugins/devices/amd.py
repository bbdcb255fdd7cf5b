"""AMD GPUs, through the amdgpu driver's sysfs files."""

import os
from pathlib import Path

from msgspec import structs

from infermux.sdk import Device
from infermux_plugins.devices.common import (
    StickyMask,
    is_suspended,
    numbered,
    read,
    read_int,
    read_pairs,
    read_sensor,
)

# The third byte of gpu_metrics is its format revision. These are for integrated GPUs.
_APU_FORMATS = (b"\x02", b"\x03")


class AmdProbe:
    name = "amd"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._mask = StickyMask()
        self.notes: list[str] = []
        self._integrated: dict[str, bool] = {}

    def probe(self) -> list[Device]:
        nodes = {
            int(node.name.removeprefix("renderD")): node / "device"
            for node in self._root.glob("sys/class/drm/renderD*")
            if read(node / "device/vendor") == "0x1002"
        }
        # sysfs shows every card, but a container may have been given only some.
        absent = [minor for minor in nodes if not (self._root / f"dev/dri/renderD{minor}").exists()]
        self.notes = [f"An AMD card has no /dev/dri/renderD{minor} here." for minor in absent]
        nodes = {minor: node for minor, node in nodes.items() if minor not in absent}
        # ROCm numbers the cards in the order of the compute driver's nodes.
        topology = self._root.glob("sys/class/kfd/kfd/topology/nodes/*")
        order = {
            read_pairs(node / "properties").get("drm_render_minor"): int(node.name)
            for node in topology
        }
        minors = sorted(nodes, key=lambda minor: (order.get(str(minor), len(order) + 1), minor))
        cards = [card for minor in minors if (card := self._card(nodes[minor]))]
        cards = [structs.replace(card, handles={"hip": str(n)}) for n, card in enumerate(cards)]
        hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
        visible = self._mask.apply(cards, os.environ.get("ROCR_VISIBLE_DEVICES"), hip)
        if len(cards) < len(nodes):
            self.notes.append("An AMD card reports no memory. It needs the amdgpu driver.")
        if hidden := len(cards) - len(visible):
            self.notes.append(f"A *_VISIBLE_DEVICES variable hides {hidden} of {len(cards)} cards.")
        return numbered("rocm", visible)

    def _card(self, folder: Path) -> Device | None:
        if not read_int(folder / "mem_info_vram_total"):
            return None
        pci = folder.resolve().name
        if pci not in self._integrated:
            # Read once, because reading it can wake a sleeping card.
            try:
                self._integrated[pci] = (folder / "gpu_metrics").read_bytes()[2:3] in _APU_FORMATS
            except OSError:
                self._integrated[pci] = False
        total, used = (
            {area: read_int(folder / f"mem_info_{area}_{figure}") or 0 for area in ("vram", "gtt")}
            for figure in ("total", "used")
        )
        # An integrated GPU's VRAM is a part of system memory that the firmware reserved. Unless
        # that is the larger, models go in the GTT: system memory that the driver can map.
        shared = self._integrated[pci] and total["gtt"] > total["vram"]
        area = "gtt" if shared else "vram"
        unique = read(folder / "unique_id")
        card = Device(
            id="rocm",
            name=read(folder / "product_name") or f"AMD GPU {read(folder / 'device')}",
            memory=total[area],
            used=used[area],
            shared=shared,
            pci=pci,
            uuid=f"GPU-{unique}" if unique.strip("0") else None,
        )
        if is_suspended(folder):
            # Reading a sensor would wake the card.
            return card
        return structs.replace(
            card,
            utilization=read_sensor(folder, "gpu_busy_percent", 100),
            temperature=read_sensor(folder, "hwmon/*/temp1_input", 1000),
            power=read_sensor(folder, "hwmon/*/power1_average", 10**6)
            or read_sensor(folder, "hwmon/*/power1_input", 10**6),
        )
