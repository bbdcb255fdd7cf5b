"""NVIDIA cards, through NVML."""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable
from typing import Any

import psutil
from msgspec import structs

from infermux.sdk import Device, EngineFailed, call_in_child
from infermux_plugins.devices.common import Mask, numbered

_CUDA_NO_DEVICE = 100
_DIE_SENSOR = 0


class NvidiaProbe:
    name = "nvidia"

    def __init__(self) -> None:
        self._mask = Mask()
        self._visible: str | None = None

    def probe(self) -> list[Device]:
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return []
            raise EngineFailed(f"NVML did not start ({error}).", "Check `nvidia-smi`.") from None
        try:
            mask = os.environ.get("CUDA_VISIBLE_DEVICES")
            partitioned = mask is not None and mask.startswith("MIG-")
            cards = []
            for key in [mask] if partitioned else range(pynvml.nvmlDeviceGetCount()):
                # A card that has fallen off the bus is still counted.
                with contextlib.suppress(pynvml.NVMLError):
                    cards.append(_card(pynvml, key))
        finally:
            pynvml.nvmlShutdown()
        if mask is not None and not partitioned:
            cards = self._mask.apply(cards, self._resolved(mask, cards))
        return list(numbered("cuda", cards))

    def _resolved(self, mask: str, cards: list[Device]) -> str:
        """NVML numbers cards by address and CUDA puts the fastest first, so mixed ones differ."""
        by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if self._visible is None and not by_address and len({card.name for card in cards}) > 1:
            self._visible = ",".join(call_in_child(cuda_uuids))
        return mask if self._visible is None else self._visible


def _card(nvml: Any, key: int | str | None) -> Device:
    if isinstance(key, str):
        # A process can use only one partition.
        handle = nvml.nvmlDeviceGetHandleByUUID(key.partition(",")[0])
        whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    else:
        handle = whole = nvml.nvmlDeviceGetHandleByIndex(key)
    pci = nvml.nvmlDeviceGetPciInfo(whole)

    def reading(ask: Callable[[], float]) -> float | None:
        with contextlib.suppress(nvml.NVMLError):
            return ask()
        return None

    card = Device(
        id="cuda",
        name=nvml.nvmlDeviceGetName(handle),
        uuid=nvml.nvmlDeviceGetUUID(handle),
        pci=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        utilization=reading(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
        temperature=reading(lambda: nvml.nvmlDeviceGetTemperatureV(whole, _DIE_SENSOR))
        # Older drivers have only this.
        or reading(lambda: nvml.nvmlDeviceGetTemperature(whole, _DIE_SENSOR)),
        power=reading(lambda: nvml.nvmlDeviceGetPowerUsage(whole) / 1000),
    )
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        # Chips such as the GB10 have no memory of their own.
        return structs.replace(card, memory=psutil.virtual_memory().total, shared=True)
    # NVML lists processes by their ids outside any container, so it cannot say what is ours.
    return structs.replace(card, memory=memory.total, used=memory.total - memory.free)


def cuda_uuids() -> list[str]:
    """The cards that the CUDA driver shows to a program here, in its order."""
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    found = []
    if (status := cuda.cuInit(0)) not in (0, _CUDA_NO_DEVICE):
        raise OSError(f"cuInit returned {status}")
    if status == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
        for index in range(count.value):
            cuda.cuDeviceGet(ctypes.byref(device), index)
            cuda.cuDeviceGetUuid(raw, device)
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found
