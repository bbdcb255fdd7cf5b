"""The variables that decide which cards a process sees."""

import os
import re
from collections.abc import Sequence

from infermux.core.devices import Device

_MASKS = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|ZE_AFFINITY_MASK")


def our_masks() -> dict[str, str]:
    """The masks under which a process sees the devices as the gateway does."""
    return {name: value for name, value in os.environ.items() if _MASKS.fullmatch(name)}


def device_masks(devices: Sequence[Device]) -> dict[str, str]:
    """The variables that show a process these cards, in this order, and no other of their kind."""

    def listed(handle: str) -> str:
        # A device that is only assumed has nothing but the number in its id.
        return ",".join(d.handles.get(handle) or d.id.partition(":")[2] for d in devices)

    match devices[0].kind if devices else None:
        case "cuda":
            names = (device.uuid or device.id.partition(":")[2] for device in devices)
            return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        case "rocm":
            # HIP reads either, and vLLM refuses to start if they differ.
            return dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), listed("hip"))
        case "intel-gpu":
            return {"ZE_AFFINITY_MASK": listed("level-zero"), "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}
        case _:
            return {"CUDA_VISIBLE_DEVICES": ""}
