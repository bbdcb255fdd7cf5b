"""Reading Ollama's store of models."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from infermux.core.errors import InvalidModel
from infermux.weights.formats.side_files import read_json

_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_IMPORTED_LAYERS = ("model", "projector", "adapter", "system", "params", "license")


class OllamaModel(NamedTuple):
    name: str
    source: str
    projector: str | None = None
    adapters: tuple[str, ...] = ()
    system: str | None = None
    parameters: dict[str, Any] = {}  # noqa: RUF012
    # The kinds of layer that are not imported, such as "template".
    others: tuple[str, ...] = ()
    # Why the model cannot be read, or None if it can.
    problem: str | None = None


def ollama_models() -> Iterator[OllamaModel]:
    stores = filter(None, (os.environ.get("OLLAMA_MODELS"), *_DEFAULT_STORES))
    for top in dict.fromkeys(Path(name).expanduser().absolute() for name in stores):
        manifests: list[Path] = []
        try:
            next(top.iterdir(), None)
            manifests = sorted(top.glob("manifests*/*/*/*/*"))
        except PermissionError:
            problem = (
                f"{top} is closed to you. Run `sudo usermod -aG ollama $USER`, and log in again."
            )
            yield OllamaModel("ollama", "", problem=problem)
        except OSError:
            continue
        # If a model is in both manifest layouts, the newer layout sorts last and wins.
        for name, manifest in {_model_name(path): path for path in manifests}.items():
            try:
                yield _read_manifest(name, manifest, top / "blobs")
            except (OSError, ValueError, InvalidModel, LookupError, TypeError, AttributeError) as e:
                yield OllamaModel(name, "", problem=f"It has no GGUF that can be read ({e!r}).")


def _model_name(manifest: Path) -> str:
    """Return a model's name as `ollama list` shows it."""
    host, namespace, model, tag = manifest.parts[-4:]
    place = "" if namespace == "library" else f"{host}/{namespace}/"
    return f"{place}{model}:{tag}".removeprefix("registry.ollama.ai/").removesuffix(":latest")


def _read_manifest(name: str, manifest: Path, blobs: Path) -> OllamaModel:
    layers: dict[str, list[Path]] = {}
    for layer in read_json(manifest)["layers"]:
        blob = blobs / layer["digest"].replace(":", "-")
        layers.setdefault(layer["mediaType"].rpartition(".")[2], []).append(blob)
    return OllamaModel(
        name,
        str(layers["model"][0]),
        next(map(str, layers.get("projector", ())), None),
        tuple(map(str, layers.get("adapter", ()))),
        layers["system"][-1].read_text("utf-8-sig") if "system" in layers else None,
        read_json(layers["params"][-1]) if "params" in layers else {},
        tuple(kind for kind in layers if kind not in _IMPORTED_LAYERS),
    )
