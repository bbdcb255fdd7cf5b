"""The build that `infermux engines install vllm` installs, and what it needs of a machine."""

from collections.abc import Sequence

from infermux.sdk import Build, Device, EngineFailed, NoDevice, find_program

_VERSION = "0.32.0"
_LEAST_CUDA, _LEAST_DRIVER = (13, 0), 580
_LEAST_CAPABILITY = (7, 5)


def cuda_build(engine: str, devices: Sequence[Device]) -> Build:
    """Raises if it could not run here, which is better known before gigabytes are downloaded."""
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
    """A version that the probe could not read is taken to be recent enough."""
    if not cards:
        raise NoDevice(
            "vLLM's own wheel is only for NVIDIA cards, and this machine has none.",
            "Install its build for ROCm, XPU or the CPU as its guide says, and name that"
            " environment in a variant's `python`.",
        )
    best = max(cards, key=lambda card: card.compute_capability or _LEAST_CAPABILITY)
    if best.compute_capability and best.compute_capability < _LEAST_CAPABILITY:
        raise NoDevice(
            f"vLLM needs a card of compute capability {_dotted(_LEAST_CAPABILITY)} or more, and"
            f" {best.name or best.id} has {_dotted(best.compute_capability)}.",
            "Run `infermux engines install llama-server` instead.",
        )
    if best.cuda_version and best.cuda_version < _LEAST_CUDA:
        raise NoDevice(
            f"vLLM's wheel needs CUDA {_dotted(_LEAST_CUDA)}, and NVIDIA's driver here supports"
            f" only {_dotted(best.cuda_version)}.",
            f"Update the driver to {_LEAST_DRIVER} or later. Or install a vLLM that was built for"
            " this driver, and name its environment in a variant's `python`.",
        )


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
