"""Devices, and the probes that find them."""

from typing import Protocol

from msgspec import Struct

CPU = "cpu"
DEVICE_KINDS = (CPU, "cuda", "rocm", "intel-gpu", "npu", "metal", "vulkan", "adb")


class Device(Struct, frozen=True, kw_only=True):
    """Somewhere that a model can run. Sizes are in bytes."""

    # `cpu`, or a kind and a number: `cuda:0`, `intel-gpu:1`, `npu:0`.
    id: str
    name: str = ""
    memory: int = 0
    # What all programs hold, and how much of that is the gateway's, where the probe can tell.
    used: int | None = None
    ours: int | None = None
    # True if it draws on system memory, as an integrated GPU or an NPU does.
    shared: bool = False
    # What identifies the hardware, since every library numbers cards its own way.
    # The address is written like "0000:c1:00.0".
    pci: str | None = None
    uuid: str | None = None
    # Its name in a library that the probe asked, such as {"openvino": "GPU.1"}.
    handles: dict[str, str] = {}
    # A CPU's physical cores that the gateway may use, its sockets, and its instruction sets.
    cores: int = 0
    sockets: int = 0
    features: tuple[str, ...] = ()
    # Where the probe can tell: how busy it is from 0 to 1, degrees Celsius, and watts.
    utilization: float | None = None
    temperature: float | None = None
    power: float | None = None
    # For an NVIDIA card: its compute capability, and the latest CUDA that its driver supports.
    compute_capability: tuple[int, int] | None = None
    cuda_version: tuple[int, int] | None = None

    @property
    def kind(self) -> str:
        return self.id.partition(":")[0]


class DeviceProbe(Protocol):
    name: str

    def probe(self) -> list[Device]:
        """The devices that are there now. Called every few seconds, on a thread.

        Return none where the hardware is absent. Raise to say why hardware cannot be used.
        A probe that returns only some of its hardware lists why in an attribute, `notes`.
        """
