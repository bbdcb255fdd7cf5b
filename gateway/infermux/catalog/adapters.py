"""Which LoRA adapters a variant can apply, and the memory that they take."""

from pathlib import Path

from msgspec import structs

from infermux.core.errors import InvalidModel
from infermux.core.variant import Capabilities, Variant


def with_usable_adapters(variant: Variant, required: str | None) -> Variant:
    """Drop unusable adapters, so that only their presets fail. Raise if `required` is unusable."""
    capabilities = variant.capabilities
    unable = f"The {variant.engine} engine takes no `adapter`. Use llamacpp, llama-server or vllm."
    verdicts = {path: capabilities.adapters.get(path, unable) for path in variant.adapters}
    if required and (reason := verdicts[required]):
        raise InvalidModel(reason)
    usable = tuple(path for path, reason in verdicts.items() if not reason)
    size = sum(map(_size, usable))
    capabilities = _with_bytes(structs.replace(capabilities, adapters=verdicts), size)
    return structs.replace(variant, adapters=usable, capabilities=capabilities)


def _size(adapter: str) -> int:
    path = Path(adapter)
    files = path.glob("adapter_model.*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _with_bytes(capabilities: Capabilities, size: int) -> Capabilities:
    """Add adapters' bytes to the memory estimate. In a split, the first card is charged for all."""
    if offload := capabilities.offload:
        first = structs.replace(offload.first_card, fixed=offload.first_card.fixed + size)
        offload = structs.replace(offload, first_card=first)
    memory = structs.replace(capabilities.memory, fixed=capabilities.memory.fixed + size)
    return structs.replace(capabilities, memory=memory, offload=offload)
