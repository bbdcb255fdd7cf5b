"""A program that checks the binding against a build's libraries. A mismatch may crash it.

Its arguments are the binding's package, the libraries' folder, and the tiny model. Its last line is
JSON with either the model's `logits` or the `problem` that it found.
"""

import ctypes
import json
import platform
import sys
from pathlib import Path
from typing import Any

from infermux.sdk import EngineFailed
from infermux_plugins.llama_builds.binding import Binding, LoadedLibraries, library_file, load
from infermux_plugins.llama_builds.tiny_model import PROMPT

_BUFFER_BYTES = 1024
_FILL_BYTE = 0xA5
# The C API does not report struct sizes, but an added or moved field shifts these defaults.
_DEFAULTS: dict[tuple[str, str], dict[str, object]] = {
    ("llama", "llama_model_default_params"): {
        "n_gpu_layers": -1,
        "split_mode": 1,
        "load_mode": -1,
        "main_gpu": 0,
        "vocab_only": False,
        "use_extra_bufts": True,
        "no_host": False,
        "load_mtp": False,
    },
    ("llama", "llama_context_default_params"): {
        "n_ctx": 512,
        "n_batch": 2048,
        "n_ubatch": 512,
        "n_seq_max": 1,
        "n_threads_batch": 4,
        "flash_attn_type": -1,
        "yarn_beta_slow": -1.0,
        "type_k": 1,
        "type_v": 1,
        "embeddings": False,
        "offload_kqv": True,
        "swa_full": True,
        "kv_unified": False,
        "n_samplers": 0,
        "ctx_other": None,
    },
    ("mtmd", "mtmd_context_params_default"): {
        "use_gpu": True,
        "n_threads": 4,
        "flash_attn_type": -1,
        "warmup": True,
        "image_max_tokens": -1,
        "batch_max_tokens": 1024,
    },
}


class _OversizedStruct(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint8 * _BUFFER_BYTES),)


def layout_difference(library: LoadedLibraries) -> str | None:
    for (name, function), defaults in _DEFAULTS.items():
        struct = getattr(getattr(library, name), function).restype
        dll = ctypes.CDLL(str(library_file(library.binding.libraries, name)))
        written, has_grown = _returned_by(getattr(dll, function), ctypes.sizeof(struct))
        if has_grown:
            return f"{struct.__name__} has more fields"
        found = struct.from_buffer_copy(written)
        for field in (
            field for field, default in defaults.items() if getattr(found, field) != default
        ):
            return f"{struct.__name__}.{field} has moved or changed"
    return None


def _returned_by(function: Any, size: int) -> tuple[bytes, bool]:
    """Return the bytes of a function's result struct, and whether it is known to exceed `size`."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        function.restype = _OversizedStruct
        return bytes(function()), False
    # On x86-64 the caller passes the buffer for a returned struct as a hidden first argument.
    buffer = ctypes.create_string_buffer(bytes([_FILL_BYTE]) * _BUFFER_BYTES, _BUFFER_BYTES)
    function(buffer)
    return buffer.raw, set(buffer.raw[size:]) != {_FILL_BYTE}


def last_logits(llama: Any, path: str) -> list[float]:
    params, no_devices = llama.llama_model_default_params(), (ctypes.c_void_p * 1)()
    params.devices = ctypes.addressof(no_devices)
    if not (model := llama.llama_model_load_from_file(path.encode(), params)):
        raise EngineFailed("it could not load a model")
    context = llama.llama_init_from_model(model, llama.llama_context_default_params())
    tokens = (llama.llama_token * len(PROMPT))(*PROMPT)
    if not context or llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(PROMPT))):
        raise EngineFailed("it could not run a model")
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return list(llama.llama_get_logits_ith(context, -1)[:size])


def check(package: str, libraries: str, model: str) -> list[float]:
    library = load(Binding(Path(package), Path(libraries)))
    silence = library.llama.llama_log_callback(lambda *_: None)
    library.llama.llama_log_set(silence, None)
    try:
        if difference := layout_difference(library):
            raise EngineFailed(difference)
        return last_logits(library.llama, model)
    finally:
        library.llama.llama_log_set(library.llama.llama_log_callback(), None)


if __name__ == "__main__":
    try:
        result: object = {"logits": check(*sys.argv[1:])}
    except Exception as error:
        result = {"problem": error.cause if isinstance(error, EngineFailed) else str(error)}
    print(json.dumps(result), flush=True)
