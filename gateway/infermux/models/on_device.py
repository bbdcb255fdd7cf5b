"""Repositories of on-device models, which hold one file for each target, and some that mislead."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel, quote

# Each is named for its files' suffix.
FILE_FORMATS = ("litertlm", "pte")
BROWSER_BUNDLE = "is a MediaPipe bundle for browsers and apps, which no engine here reads."
# Words in the name of a build that runs only on one maker's chip, or in a browser.
_SPECIAL = re.compile(
    r"(?<![a-z])(web|npu|qualcomm|qnn|mediatek|intel|samsung|tensor|coreml|mps|vulkan|cuda|metal"
    r"|(sm|mt|qcs)\d{4})(?![a-z])"
)
# Gemma's, the largest in use, takes 15 MB.
_LARGEST_VOCABULARY = 64 * 2**20


def builds(names: Iterable[str], suffix: str) -> list[str]:
    return sorted(
        name
        for name in names
        if name.lower().endswith(f".{suffix}") and not PurePosixPath(name).name.startswith(".")
    )


def pick_build(names: list[str], tag: str | None, where: str) -> str:
    """The one with `tag` in its name, or else the one that runs on the most machines."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag or '')}(?![a-z0-9])", re.IGNORECASE)
    if not (found := [name for name in names if not tag or word.search(name)]):
        raise InvalidModel(
            f"{where} has no file tagged {quote(tag or '')}.",
            f"Use a part of one of these names: {', '.join(names)}.",
        )
    return min(found, key=lambda name: (bool(_SPECIAL.search(name.lower())), len(name)))


def vocabulary_ggufs(sizes: Mapping[str, int]) -> list[str]:
    """The GGUFs that are far too small to be the same model as the build beside them.

    The hub offers llama.cpp commands for any repository with a GGUF, even one with no tensors.
    """
    largest = max((sizes[n] for suffix in FILE_FORMATS for n in builds(sizes, suffix)), default=0)
    limit = min(largest // 10, _LARGEST_VOCABULARY)
    return [name for name in builds(sizes, "gguf") if sizes[name] < limit]


def side_folder(weights: Weights) -> Path:
    """Where the model's tokenizer and settings are."""
    if weights.format not in FILE_FORMATS:
        return weights.path
    near = weights.path.parents[:2]
    return next((folder for folder in near if (folder / "tokenizer.json").is_file()), near[0])
