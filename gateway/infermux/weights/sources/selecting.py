"""Choosing the files of a hub repository that a source names, by its tag or by its link."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from infermux.core.errors import InvalidModel, did_you_mean
from infermux.core.variant import Weights
from infermux.weights.formats.finder import ModelFinder, or_installed
from infermux.weights.formats.gguf import Gguf
from infermux.weights.formats.names import files_ending
from infermux.weights.formats.types import Listing, Selection
from infermux.weights.sources.source import HubSource, model_suffixes, stands_for_folder

Sizes = Mapping[str, int]


def select(
    source: HubSource, finder: ModelFinder, sizes: Sizes, snapshot: Path | None = None
) -> Selection:
    """Select the model's files among `sizes`. `snapshot` has the files downloaded so far."""
    if not (path := source.path):
        return finder.select(sizes, source.tag, source.repo, snapshot)
    if not is_listed(path, sizes):
        remedy = did_you_mean(path, sizes) or "Check the link."
        raise InvalidModel(f"{source.repo} has no {path}.", remedy)
    if path.lower().endswith(Gguf.suffix):
        # This raises the usual error if the engine reads no GGUF.
        finder.select(["model.gguf"], None, f"{source.repo}/{path}")
        return Gguf().files_of(path, Listing(list(sizes), source.repo, sizes=dict(sizes)))
    root = _model_root(path, sizes)
    inside = {name[len(root) :]: size for name, size in sizes.items() if name.startswith(root)}
    where = f"{source.repo}/{root}".rstrip("/")
    if not stands_for_folder(path):
        return _with_prefix(root, _select_file(path[len(root) :], finder, inside, where))
    if not path.endswith("/") and files_ending(inside, ".safetensors"):
        # The link is to the safetensors, so a GGUF in the same folder must not be chosen.
        others = set(files_ending(inside, Gguf.suffix))
        inside = {name: size for name, size in inside.items() if name not in others}
    found = _with_prefix(root, finder.select(inside, None, where, snapshot and snapshot / root))
    if found.format == Gguf.name:
        # Select again in the whole repository, since the projector may be outside the folder.
        return select(structs.replace(source, path=found.weights[0]), finder, sizes)
    return found


def is_listed(path: str, sizes: Sizes) -> bool:
    """Whether the repository has the file or the folder that a link names."""
    return any(name.startswith(path) for name in sizes) if path.endswith("/") else path in sizes


def folder_of(source: HubSource, selection: Selection) -> str:
    """Return the subfolder (with its slash) that holds all of a linked model, or else ""."""
    folder = _parent(source.path or "")
    names = selection.large_files + selection.side_files
    return folder if all(name.startswith(folder) for name in names) else ""


def checked(
    source: HubSource, finder: ModelFinder, snapshot: Path, selection: Selection
) -> Weights:
    """Check the selected files, once they are in `snapshot`, and return them as weights."""
    root = folder_of(source, selection)
    within = Selection(
        selection.format,
        tuple(name.removeprefix(root) for name in selection.weights),
        projector=selection.projector and selection.projector.removeprefix(root),
        mtp_head=selection.mtp_head and selection.mtp_head.removeprefix(root),
    )
    return finder.checked(snapshot / root, within, immutable=True)


def _parent(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _model_root(path: str, sizes: Sizes) -> str:
    """Return the folder of `path` if that is a model, or "" if it is part of the top-level one."""
    folder = _parent(path)
    if "model_index.json" in sizes:
        return ""
    beside = [name for name in sizes if _parent(name) == folder]
    has_weights = any(name.endswith((".safetensors", ".xml")) for name in beside)
    is_model = has_weights and f"{folder}config.json" in sizes
    return folder if is_model or path.endswith(("/", ".safetensors")) else ""


def _select_file(name: str, finder: ModelFinder, sizes: Sizes, where: str) -> Selection:
    """Select the model whose weights include `name`, ignoring the repository's other models."""
    suffixes = {each.suffix for each in or_installed(()) if each.suffix} | {".onnx"}
    if name.endswith((".xml", ".bin")):
        # An OpenVINO model is several graphs.
        suffixes.discard(".xml")
    endings = tuple(suffixes)
    kept = {n: size for n, size in sizes.items() if n == name or not n.lower().endswith(endings)}
    if name.lower().endswith((*endings, ".xml", ".bin")):
        # The ONNX format selects model_int8.onnx only by its tag. A file with a .onnx.json beside
        # it is a Piper voice, which needs no tag.
        stem = Path(name).stem
        is_build = name.endswith(".onnx") and f"{name}.json" not in sizes
        tag = stem.removeprefix("model_") if is_build and stem.startswith("model_") else None
        if name in (found := finder.select(kept, tag, where)).weights:
            return found
    raise InvalidModel(
        f"{name} in {where} is not a model that can be used here.",
        f"Link to the repository, to its config.json, or to a {', '.join(model_suffixes())} file.",
    )


def _with_prefix(root: str, found: Selection) -> Selection:
    return structs.replace(
        found,
        weights=tuple(root + name for name in found.weights),
        side_files=tuple(root + name for name in found.side_files),
        projector=found.projector and root + found.projector,
        mtp_head=found.mtp_head and root + found.mtp_head,
    )
