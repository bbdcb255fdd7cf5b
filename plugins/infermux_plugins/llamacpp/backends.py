"""The GPUs that this build of llama.cpp can use, and which of our devices each one is."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from infermux.sdk import Device, EngineFailed
from infermux_plugins.llama_builds.binding import loaded
from infermux_plugins.llama_builds.rpc import CLIENT_ENVIRONMENT

_GPU_TYPES = (1, 2)  # Discrete and integrated.
_BACKEND_PREFIXES = {"cuda": "CUDA", "rocm": "ROCm", "intel-gpu": "SYCL", "metal": "MTL"}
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


class _DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 64),
    )


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _device_at(position: int) -> int:
    ask = loaded().ggml.ggml_backend_dev_get
    ask.restype, ask.argtypes = ctypes.c_void_p, (ctypes.c_size_t,)
    return int(ask(position))


def list_gpus(types: Sequence[int] = _GPU_TYPES) -> list[Gpu]:
    library, found = loaded(), []
    library.ggml.ggml_backend_dev_count.restype = ctypes.c_size_t
    for position in range(library.ggml.ggml_backend_dev_count()):
        facts, device = _DeviceProperties(), ctypes.c_void_p(_device_at(position))
        library.ggml_base.ggml_backend_dev_get_props(device, ctypes.byref(facts))
        if facts.type in types:
            pci = facts.device_id.decode().lower() if facts.device_id else None
            found.append(Gpu(position, facts.name.decode(), facts.description.decode(), pci))
    return found


def add_rpc_devices(addresses: Sequence[str]) -> list[Gpu]:
    """Connect to RPC servers, and return their devices in order. Call this once in a process."""
    os.environ.update(CLIENT_ENVIRONMENT)
    ggml, base = loaded().ggml, loaded().ggml_base
    ggml.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    if not (backend := ggml.ggml_backend_reg_by_name(b"RPC")):
        raise EngineFailed("This llama.cpp has no RPC backend.", "Build it with GGML_RPC=ON.")
    base.ggml_backend_reg_get_proc_address.restype = ctypes.CFUNCTYPE(
        ctypes.c_void_p, ctypes.c_char_p
    )
    name = b"ggml_backend_rpc_add_server"
    add_server = base.ggml_backend_reg_get_proc_address(ctypes.c_void_p(backend), name)
    for address in addresses:
        if not (server := add_server(address.encode())):
            raise EngineFailed("A lender's RPC server did not answer.", "See the lender's log.")
        ggml.ggml_backend_register(ctypes.c_void_p(server))
    return [gpu for gpu in list_gpus() if gpu.description in addresses]


def system_info() -> str:
    """Return the library's backends, each with its features."""
    return str(loaded().llama.llama_print_system_info().decode())


def device_list(gpus: Sequence[Gpu]) -> Any:
    """Return the null-terminated array for `llama_model_params.devices`."""
    return (ctypes.c_void_p * (len(gpus) + 1))(*(_device_at(gpu.position) for gpu in gpus))


def cpu_overrides(pattern: bytes) -> Any:
    """Return the null-terminated overrides that keep matching tensors in system memory."""
    cpu = loaded().ggml_base.ggml_backend_cpu_buffer_type
    cpu.restype = ctypes.c_void_p
    return (_TensorOverride * 2)(_TensorOverride(pattern, cpu()))


def find_gpu(device: Device, gpus: Sequence[Gpu]) -> Gpu | None:
    """Find ggml's entry for a device, by PCI address. A vendor's backend is preferred to Vulkan."""
    prefix = _BACKEND_PREFIXES.get(device.kind, ())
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
