"""PEFT's LoRA adapters, which vLLM serves beside their base, each under a name of its own."""

import json
from collections.abc import Sequence
from pathlib import Path

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Each adapter that is on the GPU at the same time takes memory there.
_MAX_ACTIVE_ADAPTERS = 4


def adapter_name(adapters: Sequence[str], adapter: str) -> str:
    return f"adapter-{adapters.index(adapter)}"


def adapter_refusal(adapter: str) -> str | None:
    """Return why this adapter would stop vLLM from starting, or None. Blocks."""
    try:
        rank = _rank(adapter)
    except (OSError, ValueError, LookupError, TypeError) as error:
        return (
            f"{adapter} is not a PEFT LoRA adapter ({error})."
            " Name a folder with adapter_config.json and adapter_model.safetensors."
        )
    return None if rank <= _RANKS[-1] else f"vLLM takes no adapter of rank over {_RANKS[-1]}."


def adapter_arguments(adapters: Sequence[str]) -> list[str]:
    if not adapters:
        return []
    rank = next(allowed for allowed in _RANKS if allowed >= max(map(_rank, adapters)))
    limits = "--max-lora-rank", rank, "--max-loras", min(len(adapters), _MAX_ACTIVE_ADAPTERS)
    modules = (json.dumps({"name": adapter_name(adapters, a), "path": a}) for a in adapters)
    counts = *limits, "--max-cpu-loras", len(adapters)
    return ["--enable-lora", *map(str, counts), "--lora-modules", *modules]


def _rank(adapter: str) -> int:
    config = json.loads(Path(adapter, "adapter_config.json").read_bytes())
    Path(adapter, "adapter_model.safetensors").stat()
    if config["peft_type"] != "LORA" or config.get("use_dora"):
        raise ValueError("it is of another kind")
    return int(config["r"])
