"""The GPUs that this build of llama.cpp can use, and which of our devices each one is."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from infermux.sdk import Device

_GPU_TYPES = (1, 2)  # Discrete and integrated.
_PREFIXES = {"cuda": "CUDA", "rocm": "ROCm", "intel-gpu": "SYCL", "metal": "MTL"}
BUILD_FLAGS = {
    "cuda": "CUDA",
    "rocm": "HIP",
    "intel-gpu": "VULKAN",
    "metal": "METAL",
    "vulkan": "VULKAN",
}


class Gpu(NamedTuple):
    """A device in ggml's list. Each backend numbers the cards its own way."""

    position: int
    name: str
    description: str
    pci: str | None


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 64),
    )


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _ggml() -> Any:
    import llama_cpp
    from llama_cpp._ggml import libggml

    llama_cpp.llama_backend_init()
    libggml.ggml_backend_dev_count.restype = ctypes.c_size_t
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    libggml.ggml_backend_dev_get.argtypes = (ctypes.c_size_t,)
    libggml.ggml_backend_dev_get_props.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return libggml


def list_gpus(types: Sequence[int] = _GPU_TYPES) -> list[Gpu]:
    ggml, found = _ggml(), []
    for position in range(ggml.ggml_backend_dev_count()):
        facts = _Properties()
        ggml.ggml_backend_dev_get_props(ggml.ggml_backend_dev_get(position), ctypes.byref(facts))
        if facts.type in types:
            pci = facts.device_id.decode().lower() if facts.device_id else None
            found.append(Gpu(position, facts.name.decode(), facts.description.decode(), pci))
    return found


def device_list(gpus: Sequence[Gpu]) -> Any:
    """The null-terminated array that a model's parameters take."""
    pointers = (_ggml().ggml_backend_dev_get(gpu.position) for gpu in gpus)
    return (ctypes.c_void_p * (len(gpus) + 1))(*pointers)


def kept_in_system_memory(pattern: bytes) -> Any:
    """The null-terminated array of overrides that keeps the tensors that match off the cards."""
    cpu = _ggml().ggml_backend_cpu_buffer_type
    cpu.restype = ctypes.c_void_p
    return (_Override * 2)(_Override(pattern, cpu()))


def find_gpu(device: Device, gpus: Sequence[Gpu]) -> Gpu | None:
    """ggml's entry for a device, by its address. Its maker's backend is preferred to Vulkan."""
    prefix = _PREFIXES.get(device.kind, ())
    same = [gpu for gpu in gpus if gpu.pci and gpu.pci == device.pci]
    if same:
        return min(same, key=lambda gpu: not gpu.name.startswith(prefix))
    if named := [gpu for gpu in gpus if gpu.name == device.handles.get("ggml")]:
        return named[0]
    # With no address to go by, only a name that no other card has is safe.
    unplaced = [gpu for gpu in gpus if not (gpu.pci and device.pci)]
    alike = [gpu for gpu in unplaced if gpu.description and gpu.description in device.name]
    if device.kind == "metal":
        alike = [gpu for gpu in unplaced if gpu.name.startswith(prefix)]
    return alike[0] if len(alike) == 1 else None
