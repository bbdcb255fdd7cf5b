"""NVIDIA cards, through NVML."""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
from msgspec import structs

from infermux.sdk import OS, Device, EngineFailed, call_in_child
from infermux_plugins.devices.common import StickyMask, is_suspended, numbered, read

_CUDA_LIBRARY = "nvcuda.dll" if OS == "windows" else "libcuda.so.1"
_CUDA_NO_DEVICE = 100
_DIE_SENSOR = 0

# The devices of each card, by NVML's index for the card or by the UUID of a partition.
_Cards = dict[int | str, list[Device]]
_Value = TypeVar("_Value")


class NvidiaProbe:
    name = "nvidia"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.notes: list[str] = []
        self._mask = StickyMask()
        self._visible_uuids: str | None = None
        self._addresses: list[Path] = []
        self._last_seen: _Cards = {}

    def probe(self) -> list[Device]:
        import pynvml

        self.notes = []
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        partitions = mask.split(",") if mask and mask.startswith("MIG-") else []
        suspended = self._suspended()
        if suspended and suspended.keys() == self._last_seen.keys():
            # Even starting NVML may wake a card.
            cards = [card for found in suspended.values() for card in found]
        else:
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                return self._without_nvml(pynvml, error)
            try:
                cards = self._read_cards(pynvml, partitions, suspended)
            finally:
                pynvml.nvmlShutdown()
        if not cards and (jetson := self._jetson()):
            self.notes = []
            return jetson
        count = len(cards)
        if mask is not None and not partitions:
            cards = self._mask.apply(cards, self._resolve_mask(mask, cards))
        if count > len(cards):
            self.notes.append(f"CUDA_VISIBLE_DEVICES hides {count - len(cards)} of {count} cards.")
        return numbered("cuda", cards)

    def _suspended(self) -> _Cards:
        """Return the cards that the kernel has powered down, as last seen but with no readings.

        Any NVML query wakes such a card, which drains a laptop's battery.
        """
        addresses = sorted(self._root.glob("sys/bus/pci/drivers/nvidia/*.0"))
        if addresses != self._addresses:
            # A card has come or gone, so NVML's indices have changed.
            self._addresses, self._last_seen = addresses, {}
        down = {path.name for path in addresses if is_suspended(path)}
        return {
            key: [
                structs.replace(card, used=None, utilization=None, temperature=None, power=None)
                for card in cards
            ]
            for key, cards in self._last_seen.items()
            if cards and cards[0].pci in down
        }

    def _without_nvml(self, nvml: Any, error: Any) -> list[Device]:
        if jetson := self._jetson():
            return jetson
        if error.value != nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise EngineFailed(f"NVML did not start ({error}).", "Check `nvidia-smi`.") from None
        # Without the driver's library, a card is of no use to CUDA.
        nodes = self._root.glob("sys/class/drm/renderD*")
        if any(read(node / "device/vendor") == "0x10de" for node in nodes):
            self.notes.append(
                "There is an NVIDIA card, and no NVML. Install NVIDIA's driver, or give the"
                " container `--gpus all`."
            )
        return []

    def _read_cards(self, nvml: Any, partitions: list[str], suspended: _Cards) -> list[Device]:
        """Ask NVML about the named partitions, or else about every card that is awake."""
        seen: _Cards = {}
        for key in partitions or range(nvml.nvmlDeviceGetCount()):
            try:
                seen[key] = suspended.get(key) or self._devices_at(nvml, key)
            except nvml.NVMLError as error:
                # A card that has fallen off the bus is still counted.
                seen[key] = []
                self.notes.append(f"NVML cannot read card {key} ({error}). Check `nvidia-smi`.")
        self._last_seen = seen
        return [card for found in seen.values() for card in found]

    def _devices_at(self, nvml: Any, key: int | str) -> list[Device]:
        """Read a card as one device, or as one for each of its MIG partitions."""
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
        """Detect a Jetson's GPU, which is not on the PCI bus and which NVML barely supports."""
        if "nvidia,tegra" not in read(self._root / "proc/device-tree/compatible"):
            return []
        name = read(self._root / "proc/device-tree/model").rstrip("\0") or "NVIDIA Jetson"
        return [Device(id="cuda:0", name=name, memory=psutil.virtual_memory().total, shared=True)]

    def _resolve_mask(self, mask: str, cards: list[Device]) -> str:
        """Convert the mask to UUIDs if NVML and CUDA may number the cards differently.

        NVML orders cards by PCI address, and CUDA by default puts the fastest first.
        """
        by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        are_mixed = len({card.name for card in cards}) > 1
        if self._visible_uuids is None and are_mixed and not by_address:
            self._visible_uuids = ",".join(call_in_child(cuda_uuids))
        return mask if self._visible_uuids is None else self._visible_uuids


def _card(nvml: Any, handle: Any, whole: Any) -> Device:
    """Describe `handle`. `whole` is the same handle, or the card that it is a MIG partition of."""
    pci = nvml.nvmlDeviceGetPciInfo(whole)

    def optional(ask: Callable[[], _Value]) -> _Value | None:
        with contextlib.suppress(nvml.NVMLError):
            return ask()
        return None

    card = Device(
        id="cuda",
        name=nvml.nvmlDeviceGetName(handle),
        uuid=nvml.nvmlDeviceGetUUID(handle),
        pci=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        utilization=optional(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
        temperature=optional(lambda: nvml.nvmlDeviceGetTemperatureV(whole, _DIE_SENSOR))
        # Older drivers have only this.
        or optional(lambda: nvml.nvmlDeviceGetTemperature(whole, _DIE_SENSOR)),
        power=optional(lambda: nvml.nvmlDeviceGetPowerUsage(whole) / 1000),
        compute_capability=optional(lambda: nvml.nvmlDeviceGetCudaComputeCapability(whole)),
        # NVML writes CUDA 12.8 as 12080.
        cuda_version=optional(lambda: divmod(nvml.nvmlSystemGetCudaDriverVersion() // 10, 100)),
    )
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        # Chips such as the GB10 have no memory of their own.
        return structs.replace(card, memory=psutil.virtual_memory().total, shared=True)
    # `ours` stays unset: NVML reports the host's process ids, which differ in a container.
    return structs.replace(card, memory=memory.total, used=memory.total - memory.free)


def cuda_uuids() -> list[str]:
    """List the UUIDs of the cards that the CUDA driver shows to this process, in CUDA's order."""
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
