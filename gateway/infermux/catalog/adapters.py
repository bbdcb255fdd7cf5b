"""Which LoRA adapters a variant can apply, and the memory that they take."""

from pathlib import Path

from msgspec import structs

from infermux.core.engine import Capabilities, Variant
from infermux.core.errors import InvalidModel


def with_usable_adapters(variant: Variant, own: str | None) -> Variant:
    """A preset's adapter that cannot be used fails only that preset. The variant's `own` must."""
    found = variant.capabilities
    unable = f"The {variant.engine} engine takes no `adapter`. Use llamacpp, llama-server or vllm."
    verdicts = {path: found.adapters.get(path, unable) for path in variant.adapters}
    if own and (why := verdicts[own]):
        raise InvalidModel(why)
    usable = tuple(path for path, why in verdicts.items() if not why)
    found = _with_bytes(structs.replace(found, adapters=verdicts), sum(map(_size, usable)))
    return structs.replace(variant, adapters=usable, capabilities=found)


def _size(adapter: str) -> int:
    path = Path(adapter)
    files = path.glob("adapter_model.*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _with_bytes(found: Capabilities, size: int) -> Capabilities:
    """An adapter's tensors follow their layers. In a split, the first card is charged with all."""
    if offload := found.offload:
        first = structs.replace(offload.first_card, fixed=offload.first_card.fixed + size)
        offload = structs.replace(offload, first_card=first)
    memory = structs.replace(found.memory, fixed=found.memory.fixed + size)
    return structs.replace(found, memory=memory, offload=offload)
