"""llama.cpp's prebuilt programs, from conda-forge."""

from collections.abc import Sequence

from infermux.sdk import OS, Build, Device

VERSION = "9222"
_GIB = 2**30
INSTALL = "`infermux engines install llama-server`"


def server_builds(devices: Sequence[Device]) -> list[Build]:
    """There is none for ROCm. Every build but the Mac's has Vulkan, which serves AMD's cards."""

    def build(label: str, kinds: tuple[str, ...], variant: str, size: int) -> Build:
        return Build(
            engine="llama-server",
            label=f"llama.cpp b{VERSION} for {label}",
            kinds=(*kinds, "cpu"),
            conda=(f"llama.cpp =={VERSION} {variant}",),
            size=size * _GIB,
            check=("llama-server", "--version"),
        )

    if OS == "darwin":
        return [build("Metal and the CPU", ("metal",), "*", 1)]
    cards = "cuda", "rocm", "intel-gpu", "vulkan"
    plain = build("Vulkan and the CPU", cards, "cpu_*", 1)
    if any(device.kind == "cuda" for device in devices):
        # Unlike CUDA 13, this runs on cards back to the GTX 900 series.
        return [build("CUDA, Vulkan and the CPU", cards, "cuda129_*", 3), plain]
    return [plain]
