"""A program that shows whether the binding matches a build's libraries. A mismatch may crash it.

Its arguments are the binding's package, the libraries' folder, and the tiny model. It prints the
model's logits as JSON, or exits with the reason.
"""

import ctypes
import json
import platform
import sys
from pathlib import Path
from typing import Any

from infermux_plugins.llama_builds.binding import Binding, Loaded, library_file, load
from infermux_plugins.llama_builds.tiny_model import PROMPT

_ROOM_BYTES, _UNWRITTEN = 1024, 0xA5
# No call gives the size of a struct. A field that has been added or moved shifts these defaults.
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


class _Roomy(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint8 * _ROOM_BYTES),)


def layout_difference(library: Loaded) -> str | None:
    for (name, function), defaults in _DEFAULTS.items():
        struct = getattr(getattr(library, name), function).restype
        own = ctypes.CDLL(str(library_file(library.binding.libraries, name)))
        written, has_grown = _returned_by(getattr(own, function), ctypes.sizeof(struct))
        if has_grown:
            return f"{struct.__name__} has more fields"
        found = struct.from_buffer_copy(written)
        for field in (field for field, usual in defaults.items() if getattr(found, field) != usual):
            return f"{struct.__name__}.{field} has moved or changed"
    return None


def _returned_by(function: Any, size: int) -> tuple[bytes, bool]:
    """The struct that a function returns, and whether it is known to be larger than `size`."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        function.restype = _Roomy
        return bytes(function()), False
    # On x86-64 the caller passes the room for the struct as a first argument.
    room = ctypes.create_string_buffer(bytes([_UNWRITTEN]) * _ROOM_BYTES, _ROOM_BYTES)
    function(room)
    return room.raw, set(room.raw[size:]) != {_UNWRITTEN}


def last_logits(llama: Any, path: str) -> list[float]:
    params, no_devices = llama.llama_model_default_params(), (ctypes.c_void_p * 1)()
    params.devices = ctypes.addressof(no_devices)
    if not (model := llama.llama_model_load_from_file(path.encode(), params)):
        sys.exit("it could not load a model")
    context = llama.llama_init_from_model(model, llama.llama_context_default_params())
    tokens = (llama.llama_token * len(PROMPT))(*PROMPT)
    if not context or llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(PROMPT))):
        sys.exit("it could not run a model")
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return list(llama.llama_get_logits_ith(context, -1)[:size])


def main(package: str, libraries: str, model: str) -> None:
    try:
        library = load(Binding(Path(package), Path(libraries)))
    except Exception as error:
        sys.exit(str(getattr(error, "cause", error)))
    silence = library.llama.llama_log_callback(lambda *_: None)
    library.llama.llama_log_set(silence, None)
    if difference := layout_difference(library):
        sys.exit(difference)
    print(json.dumps(last_logits(library.llama, model)), flush=True)
    library.llama.llama_log_set(library.llama.llama_log_callback(), None)


if __name__ == "__main__":
    main(*sys.argv[1:])
