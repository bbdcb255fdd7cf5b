"""NVIDIA cards, through NVML."""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

from infermux.sdk import OS, Device, EngineFailed, call_in_child
from infermux_plugins.devices.common import Mask, numbered, read

_CUDA_LIBRARY = "nvcuda.dll" if OS == "windows" else "libcuda.so.1"
_CUDA_NO_DEVICE = 100
_DIE_SENSOR = 0


class NvidiaProbe:
    name = "nvidia"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.notes: list[str] = []
        self._mask = Mask()
        self._visible: str | None = None

    def probe(self) -> list[Device]:
        import pynvml

        self.notes = []
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if jetson := self._jetson():
                return jetson
            # Without the driver's library, a card is of no use to CUDA.
            nodes = self._root.glob("sys/class/drm/renderD*")
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                cause = f"NVML did not start ({error})."
                raise EngineFailed(cause, "Check `nvidia-smi`.") from None
            if any(read(node / "device/vendor") == "0x10de" for node in nodes):
                self.notes.append(
                    "There is an NVIDIA card, and no NVML. Install NVIDIA's driver, or give the"
                    " container `--gpus all`."
                )
            return []
        try:
            mask = os.environ.get("CUDA_VISIBLE_DEVICES")
            partitioned = mask is not None and mask.startswith("MIG-")
            cards = []
            for key in (
                mask.split(",") if mask and partitioned else range(pynvml.nvmlDeviceGetCount())
            ):
                try:
                    cards += self._cards_at(pynvml, key)
                except pynvml.NVMLError as error:
                    # A card that has fallen off the bus is still counted.
                    self.notes.append(f"NVML cannot read card {key} ({error}). Check `nvidia-smi`.")
        finally:
            pynvml.nvmlShutdown()
        if not cards and (jetson := self._jetson()):
            self.notes = []
            return jetson
        count = len(cards)
        if mask is not None and not partitioned:
            cards = self._mask.apply(cards, self._resolved(mask, cards))
        if count > len(cards):
            self.notes.append(f"CUDA_VISIBLE_DEVICES hides {count - len(cards)} of {count} cards.")
        return list(numbered("cuda", cards))

    def _cards_at(self, nvml: Any, key: int | str) -> list[Device]:
        """A card, or each of its MIG partitions."""
        if isinstance(key, str):
            part = nvml.nvmlDeviceGetHandleByUUID(key.strip())
            return [_card(nvml, part, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))]
        whole, parts = nvml.nvmlDeviceGetHandleByIndex(key), None
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetMigMode(whole)[0]:
                parts = range(nvml.nvmlDeviceGetMaxMigDeviceCount(whole))
        if parts is None:
            return [_card(nvml, whole, whole)]
        found = []
        for index in parts:
            with contextlib.suppress(nvml.NVMLError):
                found.append(
                    _card(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, index), whole)
                )
        if not found:
            self.notes.append(
                f"Card {key} is in MIG mode, with no partition that may be used. Make one with"
                " `nvidia-smi mig -cgi PROFILE -C`."
            )
        return found

    def _jetson(self) -> list[Device]:
        """Its GPU is on no bus, and NVML knows little or nothing of it."""
        if "nvidia,tegra" not in read(self._root / "proc/device-tree/compatible"):
            return []
        name = read(self._root / "proc/device-tree/model").rstrip("\0") or "NVIDIA Jetson"
        return [Device(id="cuda:0", name=name, memory=psutil.virtual_memory().total, shared=True)]

    def _resolved(self, mask: str, cards: list[Device]) -> str:
        """NVML numbers cards by address and CUDA puts the fastest first, so mixed ones differ."""
        by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if self._visible is None and not by_address and len({card.name for card in cards}) > 1:
            self._visible = ",".join(call_in_child(cuda_uuids))
        return mask if self._visible is None else self._visible


def _card(nvml: Any, handle: Any, whole: Any) -> Device:
    """`whole` is the card that `handle` is, or is a partition of."""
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
    cuda = ctypes.CDLL(_CUDA_LIBRARY)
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
