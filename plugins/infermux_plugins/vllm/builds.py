"""The build that `infermux engines install vllm` installs, and what it needs of a machine."""

from collections.abc import Sequence

from infermux.sdk import Build, Device, EngineFailed, NoDevice, find_program

_VERSION = "0.32.0"
_MIN_CUDA = (13, 0)
_MIN_DRIVER = 580
_MIN_CAPABILITY = (7, 5)


def cuda_build(engine: str, devices: Sequence[Device]) -> Build:
    """Return the CUDA build. Raises if it could not run here, before gigabytes are downloaded."""
    _check_cards([device for device in devices if device.kind == "cuda"])
    if not (find_program("gcc") or find_program("clang")):
        raise EngineFailed(
            "vLLM needs a C compiler when it starts, for Triton, and PATH has no gcc or clang.",
            "Install one, as with `apt install gcc`, and try again.",
        )
    return Build(
        engine=engine,
        label=f"vLLM {_VERSION} for CUDA",
        kinds=("cuda",),
        pip=(f"vllm[audio]=={_VERSION}",),
        size=12 * 2**30,
        check=("python", "-c", "import vllm"),
    )


def _check_cards(cards: Sequence[Device]) -> None:
    """Raise unless the best card can run vLLM. An unknown version counts as recent enough."""
    if not cards:
        raise NoDevice(
            "vLLM's own wheel is only for NVIDIA cards, and this machine has none.",
            "Install its build for ROCm, XPU or the CPU as its guide says, and name that"
            " environment in a variant's `python`.",
        )
    best = max(cards, key=lambda card: card.compute_capability or _MIN_CAPABILITY)
    if best.compute_capability and best.compute_capability < _MIN_CAPABILITY:
        raise NoDevice(
            f"vLLM needs a card of compute capability {_dotted(_MIN_CAPABILITY)} or more, and"
            f" {best.name or best.id} has {_dotted(best.compute_capability)}.",
            "Run `infermux engines install llama-server` instead.",
        )
    if best.cuda_version and best.cuda_version < _MIN_CUDA:
        raise NoDevice(
            f"vLLM's wheel needs CUDA {_dotted(_MIN_CUDA)}, and NVIDIA's driver here supports"
            f" only {_dotted(best.cuda_version)}.",
            f"Update the driver to {_MIN_DRIVER} or later. Or install a vLLM that was built for"
            " this driver, and name its environment in a variant's `python`.",
        )


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
