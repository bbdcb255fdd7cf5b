"""SmolLM2 on each of the two engines that run llama.cpp."""

from tests import assets
from tests.engines.exact import EXACT_LLAMACPP

ENGINES = ("llamacpp", "llama-server")


def exact(engine, source, **keys):
    """With no rounding that depends on the batch or the cache."""
    options = EXACT_LLAMACPP
    if engine == "llama-server":
        options = {
            "command": [str(assets.llama_server())],
            "kv_type": "f32",
            "args": ["-fa", "off"],
        }
    return {"engine": engine, "source": str(source), "context": 2048, "options": options} | keys
