"""Devices, and the probes that find them."""

from typing import Protocol

from msgspec import Struct

CPU = "cpu"
DEVICE_KINDS = (CPU, "cuda", "rocm", "intel-gpu", "npu", "metal", "vulkan", "adb")


def peer_of(device_id: str) -> str:
    """Return the remote that lends a device such as attic/cuda:0, or "" if it is ours."""
    return device_id.rpartition("/")[0]


class Device(Struct, frozen=True, kw_only=True):
    """Somewhere that a model can run. Sizes are in bytes."""

    # `cpu`, or a kind and a number: `cuda:0`, `intel-gpu:1`, `npu:0`. A borrowed device's id
    # begins with its remote's name: `attic/cuda:0`.
    id: str
    name: str = ""
    memory: int = 0
    # The memory that all programs use, and the gateway's part of that, where the probe can tell.
    used: int | None = None
    ours: int | None = None
    # True if the device uses system memory, as an integrated GPU or an NPU does.
    shared: bool = False
    # These identify the hardware, since every library numbers cards its own way. A PCI address is
    # written like "0000:c1:00.0".
    pci: str | None = None
    uuid: str | None = None
    # The device's name in each library that the probe asked, such as {"openvino": "GPU.1"}.
    handles: dict[str, str] = {}
    # A CPU's physical cores that the gateway may use, its sockets, and its instruction sets.
    cores: int = 0
    sockets: int = 0
    features: tuple[str, ...] = ()
    # Where the probe can tell: load from 0 to 1, degrees Celsius, and watts.
    utilization: float | None = None
    temperature: float | None = None
    power: float | None = None
    # For an NVIDIA card: its compute capability, and the latest CUDA that its driver supports.
    compute_capability: tuple[int, int] | None = None
    cuda_version: tuple[int, int] | None = None

    @property
    def kind(self) -> str:
        return self.id.rpartition("/")[2].partition(":")[0]

    @property
    def peer(self) -> str:
        return peer_of(self.id)


class DeviceProbe(Protocol):
    name: str

    def probe(self) -> list[Device]:
        """Return the devices that are present. Called every few seconds, on a thread.

        Return an empty list if the hardware is absent. Raise to say why hardware cannot be used.
        A probe that skips some of its hardware lists the reasons in an attribute, `notes`.
        """
