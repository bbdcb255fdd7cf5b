"""Finds an imported model's modalities and task, from its command and its projector."""

import contextlib
from pathlib import Path
from typing import Any

from infermux.core.errors import InvalidModel
from infermux.weights.formats.gguf_header import read_header

_TASK_FLAGS = {"rerank": {"--rerank", "--reranking"}, "embed": {"--embedding", "--embeddings"}}


def projected_modalities(path: str) -> list[str] | None:
    """The modalities that a projector's header declares, or None if it is not a readable GGUF."""
    with contextlib.suppress(OSError, ValueError, InvalidModel):
        fields = read_header(Path(path)).fields
        if fields.get("general.architecture") != "clip":
            return []
        audio = bool(fields.get("clip.has_audio_encoder"))
        image = bool(fields.get("clip.has_vision_encoder", not audio))
        return ["image"] * image + ["audio"] * audio
    return None


def modalities_of(capabilities: dict[str, Any], projector: str) -> list[str] | None:
    """A model's input modalities, or None for text alone.

    If none is declared, a projector that cannot be read is assumed to add image and audio.
    """
    given = capabilities.get("in")
    found = set(map(str, given)) if isinstance(given, list) else set[str]()
    if projector:
        found.update(projected_modalities(projector) or (() if found else ("image", "audio")))
    others = [kind for kind in ("image", "audio") if kind in found]
    return ["text", *others] if others else None


def task_of(capabilities: dict[str, Any], command: list[str]) -> str | None:
    if capabilities.get("reranker") is True:
        return "rerank"
    return next((task for task, flags in _TASK_FLAGS.items() if flags & set(command)), None)
