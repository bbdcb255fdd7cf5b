"""The environment variables that decide which GPUs a process sees."""

import os
import re
from collections.abc import Sequence

from infermux.core.devices import Device

_MASKS = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|ZE_AFFINITY_MASK")


def our_masks() -> dict[str, str]:
    """Return the gateway's own device masks, so that a child sees the same devices."""
    return {name: value for name, value in os.environ.items() if _MASKS.fullmatch(name)}


def device_masks(devices: Sequence[Device]) -> dict[str, str]:
    """Return the variables that show a process only these cards of their kind, in this order."""

    def listed(handle: str) -> str:
        # A device that no probe found has no handle, so the number in its id is used.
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
