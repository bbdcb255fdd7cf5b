"""Whether llama.cpp can load a GGUF, as far as its header shows."""

import functools
from pathlib import Path

from infermux.sdk import InvalidModel, Weights, not_a_model, quote, read_header
from infermux_plugins.llama_builds.binding import chosen_binding, library_file

# Ollama's own engine has other names for these, and keeps a model's encoders in the same file.
_OLLAMA_ARCHITECTURES = ("gptoss", "qwen25vl", "mllama", "glm4moelite", "deepseekocr", "olmo3")
_OLLAMA_TENSORS = ("v.", "mm.", "a.", "s.", "mtp.")


def check_loadable(weights: Weights) -> None:
    """Raise `InvalidModel` for a GGUF that is no language model, or is Ollama's own. Blocks."""
    header = read_header(weights.path)
    if what := not_a_model(header):
        cause = f"{weights.path.name} is {what}, not a language model."
        raise InvalidModel(cause, "Name the model's main GGUF.")
    # A model for llama.cpp would not load without this key.
    unconverted = header.architecture == "gemma3" and not header.get(
        "gemma3.attention.layer_norm_rms_epsilon"
    )
    if (
        header.architecture in _OLLAMA_ARCHITECTURES
        or any(tensor.name.startswith(_OLLAMA_TENSORS) for tensor in header.tensors)
        or unconverted
    ):
        raise InvalidModel(
            f"This GGUF of {quote(header.architecture)} is in Ollama's own layout, which llama.cpp"
            " cannot load.",
            "Use a GGUF from the hub, or leave the model with Ollama and name that as a remote.",
        )


def knows_architecture(architecture: str) -> bool:
    """Search the library's file for the name, since loading it would start every GPU's driver."""
    binding = chosen_binding()
    file = binding and library_file(binding.libraries, "llama")
    return not file or _contains_string(file, file.stat().st_mtime_ns, architecture)


@functools.cache
def _contains_string(library: Path, modified_ns: int, name: str) -> bool:
    return f"{name}\0".encode() in library.read_bytes()
