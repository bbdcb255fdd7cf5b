"""Recognising shards and hardware-specific builds by their file names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from infermux.core.errors import InvalidModel, quote

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.(gguf|safetensors)$)", re.IGNORECASE)

# Words in the name of a build that runs only on one maker's chip, or in a browser.
_HARDWARE_SPECIFIC = re.compile(
    r"(?<![a-z])(web|npu|qualcomm|qnn|mediatek|intel|samsung|tensor|coreml|mps|vulkan|cuda|metal"
    r"|(sm|mt|qcs)\d{4})(?![a-z])"
)


def shard_names(name: str) -> tuple[str, ...]:
    """List every shard of the split model that `name` belongs to, or just `name`."""
    if not (match := SHARD.search(name)) or int(match[2]) == 0:
        return (name,)
    numbers = range(1, int(match[2]) + 1)
    return tuple(SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers)


def files_ending(names: Iterable[str], suffix: str) -> list[str]:
    return sorted(
        name
        for name in names
        if name.lower().endswith(suffix) and not PurePosixPath(name).name.startswith(".")
    )


def pick_build(names: list[str], tag: str | None, where: str) -> str:
    """Pick a file with `tag` (if any) in its name, preferring one that runs on any hardware."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag or '')}(?![a-z0-9])", re.IGNORECASE)
    if not (found := [name for name in names if not tag or word.search(name)]):
        raise InvalidModel(
            f"{where} has no file tagged {quote(tag or '')}.",
            f"Use a part of one of these names: {', '.join(names)}.",
        )
    return min(found, key=lambda name: (bool(_HARDWARE_SPECIFIC.search(name.lower())), len(name)))
