"""What Ollama's listings say of a model's weights."""

import contextlib
import functools
import math
import re
from typing import Any

from msgspec import Struct

from infermux.catalog.entry import CatalogEntry
from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.runtime.threads import in_background
from infermux.weights.formats.gguf_header import read_header
from infermux.weights.metadata import file_sizes, read_metadata

UNKNOWN = "unknown"


class Details(Struct, frozen=True):
    """No field may be null, because some clients fail on one."""

    format: str = UNKNOWN
    family: str = UNKNOWN
    families: tuple[str, ...] = (UNKNOWN,)
    parameter_size: str = UNKNOWN
    quantization_level: str = UNKNOWN
    parent_model: str = ""


class Facts(Struct, frozen=True):
    size: int = 0
    modified: float | None = None
    details: Details = Details()
    # Metadata, under GGUF's key names.
    info: dict[str, Any] = {}
    thinks: bool = False


async def facts_of(entry: CatalogEntry) -> Facts:
    if (variant := entry.variant) and (weights := variant.weights):
        with contextlib.suppress(OSError, InvalidModel):
            changed = weights.files[0].stat().st_mtime
            return await in_background(lambda: _read(weights, variant.chat_template, changed))
    return Facts()


@functools.lru_cache(maxsize=512)
def _read(weights: Weights, template: str | None, changed: float) -> Facts:
    metadata = read_metadata(weights)
    family, count, level = metadata.architecture or UNKNOWN, 0, UNKNOWN
    info: dict[str, Any] = {f"{family}.embedding_length": metadata.hidden_size}
    if weights.format == "gguf":
        from gguf import LlamaFileType

        fields = read_header(weights.path).fields
        info = {
            key: value if isinstance(value, str | int | float) else None
            for key, value in fields.items()
            if not key.startswith("tokenizer.chat_template")
        }
        tensors = (tensor for file in weights.files for tensor in read_header(file).tensors)
        info["general.parameter_count"] = count = sum(math.prod(t.shape) for t in tensors)
        with contextlib.suppress(ValueError):
            level = LlamaFileType(fields.get("general.file_type", -1)).name.partition("_")[2]
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else UNKNOWN
    return Facts(
        sum(file_sizes(weights).values()),
        changed,
        Details(weights.format, family, (family,), size, level),
        info,
        bool(re.search(r"think|reasoning", template or metadata.chat_template or "", re.I)),
    )
