"""Which files make up a model, and whether they are whole."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from msgspec import Struct

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel, did_you_mean, quote
from infermux.models import litertlm, pte
from infermux.models.gguf_header import MAGIC, read_header
from infermux.models.on_device import (
    BROWSER_BUNDLE,
    FILE_FORMATS,
    builds,
    pick_build,
    vocabulary_ggufs,
)

FORMATS = ("openvino", "gguf", "safetensors", *FILE_FORMATS)
IR_MODELS = ("openvino_model.xml", "openvino_language_model.xml", "openvino_encoder_model.xml")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.(gguf|safetensors)$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|mxfp4)(?![a-z0-9])")
_BEST_QUANTS = ("q4_k_m", "q4_0", "q4_k_s", "q5_k_m", "q6_k", "q8_0")
_SIDE_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|chat_template|(\w+_)?(pre)?processor_config|model\.safetensors\.index|vocab|normalizer"
    r"|modules|sentence_bert_config|config_sentence_transformers|tekken|\d_\w+/config)\.json"
    r"|chat_template\.jinja|merges\.txt|vocab\.txt|(tokenizer|tiktoken|spiece)\.model"
    r"|\d_Dense/model\.safetensors"
)


class Selection(Struct, frozen=True):
    """Files of one format. `weights` are the large ones."""

    format: str
    weights: tuple[str, ...]
    side_files: tuple[str, ...] = ()
    projector: str | None = None

    @property
    def large_files(self) -> tuple[str, ...]:
        return (*self.weights, self.projector) if self.projector else self.weights


class OtherFormat(InvalidModel):
    """A source that only an engine of other `formats` can use."""

    formats: tuple[str, ...] = ()

    @classmethod
    def of(cls, cause: str, remedy: str, formats: Sequence[str]) -> "OtherFormat":
        error = cls(cause, remedy)
        error.formats = tuple(formats)
        return error


def select_files(
    names: Collection[str], formats: Sequence[str], tag: str | None, where: str
) -> Selection:
    """The fewest of a repository's or folder's files that make one model.

    Where `names` maps each file to its size, a GGUF that is only a vocabulary is passed over.
    """
    hollow = vocabulary_ggufs(names) if isinstance(names, Mapping) else []
    names = [name for name in names if name not in hollow]
    if selection := _select(names, formats, tag, where, hollow):
        return selection
    others = [name for name in FORMATS if _select(names, [name], None, where, hollow)]
    causes = [f"{where} holds no model in a format that can be used here ({', '.join(formats)})."]
    causes += [f"{name} is too small to hold weights: it is a vocabulary." for name in hollow[:1]]
    causes += [f"{name} {BROWSER_BUNDLE}" for name in builds(names, "task")[:1]]
    remedy = (
        f"Choose an engine that reads {' or '.join(others)}, which it does hold."
        if others
        else "Choose a source with GGUF files, OpenVINO IR, safetensors and a config.json, a "
        ".litertlm or a .pte."
    )
    raise OtherFormat.of(" ".join(causes), remedy, others)


def _select(
    names: list[str], formats: Sequence[str], tag: str | None, where: str, hollow: list[str]
) -> Selection | None:
    top = sorted(name for name in names if "/" not in name)
    side = tuple(name for name in sorted(names) if _SIDE_FILES.fullmatch(name))
    for wanted in formats:
        if wanted == "openvino" and not tag and any(name in top for name in IR_MODELS):
            ir = tuple(name for name in top if re.fullmatch(r"openvino_\w+\.(xml|bin)", name))
            return Selection(wanted, ir, side)
        if wanted == "gguf" and (ggufs := _gguf_models(names)):
            chosen = _pick_gguf(ggufs, tag, where)
            return Selection(wanted, shard_names(chosen), projector=_projector(chosen, names))
        if wanted == "safetensors" and "config.json" in top:
            # Some repositories hold the same weights twice, as consolidated.safetensors too.
            shards = tuple(
                name for name in top if re.fullmatch(r"model([-.].+)?\.safetensors", name)
            )
            if shards:
                # A model's own code is run only where the config trusts it.
                side += tuple(name for name in top if name.endswith(".py"))
                return Selection(wanted, tuple(sorted({*shards, *shard_names(shards[0])})), side)
        if wanted in FILE_FORMATS and (found := builds(names, wanted)):
            chosen = pick_build(found, tag, where)
            if wanted == "pte":
                return _program_files(chosen, names, hollow)
            return Selection(wanted, (chosen,))
    return None


def _program_files(program: str, names: Collection[str], hollow: Sequence[str] = ()) -> Selection:
    """A .pte has no tokenizer or template, and may keep its weights in a .ptd."""
    path = PurePosixPath(program)
    near = [
        n for n in sorted(names) if PurePosixPath(n).parent in (path.parent, path.parent.parent)
    ]
    side = [name for name in near if _SIDE_FILES.fullmatch(PurePosixPath(name).name)]
    if not any("chat_template" in name for name in side):
        side += hollow[:1]
    data = [name for name in (str(path.with_suffix(".ptd")),) if name in names]
    return Selection("pte", (program, *data), tuple(side))


def _gguf_models(names: Collection[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not re.search(r"mmproj|imatrix|^\.", PurePosixPath(name).name.lower())
        and shard_names(name)[0] == name
    )


def _pick_gguf(names: list[str], tag: str | None, where: str) -> str:
    def label(name: str) -> str:
        found = _QUANT.findall(name.lower())
        return str(found[-1]) if found else PurePosixPath(name).stem.lower()

    if not tag:
        ranks = {quant: rank for rank, quant in enumerate(_BEST_QUANTS)}
        return min(names, key=lambda name: (ranks.get(label(name), len(ranks)), len(name)))
    ending = re.compile(rf"(^|[-./]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    matches = [n for n in names if label(n) == tag.lower() or ending.search(_SHARD.sub("", n))]
    if not matches:
        raise InvalidModel(
            f"{where} has no GGUF tagged {quote(tag)}.",
            did_you_mean(tag, {label(name).upper() for name in names}),
        )
    return min(matches, key=len)


def _projector(model: str, names: Collection[str]) -> str | None:
    """The one that is named for the model, or any if no other model could be its owner."""

    def family(name: str) -> str:
        stem = _QUANT.sub("", _SHARD.sub("", PurePosixPath(name).name.lower()))
        return re.sub(r"mmproj|\.gguf$|\b(model|ud)\b|[^a-z0-9]", "", stem)

    found = [n for n in names if re.fullmatch(r"(.*/)?(?!\.)[^/]*mmproj[^/]*\.gguf", n.lower())]
    named = [name for name in found if family(name) == family(model)]
    alone = {family(name) for name in _gguf_models(names)} <= {family(model)}
    return min(
        named or found * alone, key=lambda n: ("f16" not in n.lower(), len(n), n), default=None
    )


def shard_names(name: str) -> tuple[str, ...]:
    """Every file of the split model that `name` is one of, or just `name`."""
    if not (match := _SHARD.search(name)) or int(match[2]) == 0:
        return (name,)
    numbers = range(1, int(match[2]) + 1)
    return tuple(_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers)


def local_weights(path: Path, formats: Sequence[str]) -> Weights:
    """The model in a file or folder. A file's content gives its format, whatever its name."""
    if path.is_dir():
        names = {child.name: child.stat().st_size for child in path.iterdir() if child.is_file()}
        selection = select_files(names, formats, None, str(path))
        kind = "GGUF" if selection.format == "gguf" else f".{selection.format}"
        models = _gguf_models(names) if kind == "GGUF" else builds(names, selection.format)
        if selection.format in ("gguf", *FILE_FORMATS) and len(models) > 1:
            raise InvalidModel(
                f"{path} holds several {kind} models: {', '.join(models)}.",
                "Name one of the files.",
            )
        return checked_weights(path, selection, immutable=False)
    if not path.is_file():
        raise InvalidModel(
            f"There is no file or folder at {path}.",
            'Correct the path, or give a hub id such as "org/name".',
        )
    with path.open("rb") as file:
        start = file.read(64)
    signs = {
        "openvino": start.startswith(b"<?xml"),
        "gguf": start.startswith(MAGIC),
        "litertlm": start.startswith(litertlm.MAGIC),
        "pte": start[4:8] == pte.MAGIC,
        "safetensors": start[8:9] == b"{",
    }
    if found := next((name for name, sign in signs.items() if sign), None):
        return _named_file(path, found, formats)
    if path.suffix == ".task":
        raise InvalidModel(f"{path} {BROWSER_BUNDLE}", "Use the model's .litertlm.")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidModel(f"{path} is a Git LFS pointer, not the model.", "Run `git lfs pull`.")
    raise InvalidModel(
        f"{path} is not a GGUF, safetensors, OpenVINO IR, .litertlm or .pte file.",
        "If a download was cut short, fetch it again.",
    )


def _named_file(path: Path, found: str, formats: Sequence[str]) -> Weights:
    if found not in formats:
        raise OtherFormat.of(
            f"{path} is in the {found} format, and the engine reads {' and '.join(formats)}.",
            "Leave `engine` out, or choose another.",
            [found],
        )
    if found == "litertlm":
        return checked_weights(path.parent, Selection(found, (path.name,)), False)
    if found == "pte":
        names = [child.name for child in path.parent.glob("*")]
        return checked_weights(path.parent, _program_files(path.name, names), False)
    if found == "gguf":
        projector = _projector(path.name, [child.name for child in path.parent.glob("*")])
        selection = Selection(found, shard_names(path.name), projector=projector)
        return checked_weights(path.parent, selection, False)
    weights = local_weights(path.parent, [found])
    if path not in weights.files:
        raise InvalidModel(
            f"{path} is not part of the model in its folder.",
            f"Give it a folder of its own, and name it {weights.files[0].name}.",
        )
    return weights


def checked_weights(folder: Path, selection: Selection, immutable: bool) -> Weights:
    files = tuple(folder / name for name in selection.weights)
    for file in files:
        if not file.is_file():
            raise InvalidModel(f"{file} is missing.", "Put every part of the model in one folder.")
    path, projector = folder, None
    if selection.format == "gguf":
        _check_gguf(files)
        path = files[0]
        if selection.projector and projects_into(folder / selection.projector, path):
            projector = folder / selection.projector
    elif selection.format in FILE_FORMATS:
        path = files[0]
        (pte.read_program if selection.format == "pte" else litertlm.read_bundle)(path)
    elif selection.format == "openvino":
        for file in files:
            if file.suffix == ".xml":
                _check_ir(file)
    return Weights(
        format=selection.format, path=path, files=files, immutable=immutable, projector=projector
    )


def projects_into(projector: Path, model: Path) -> bool:
    """Whether it is a projector, and one of the model's width."""
    header, width = read_header(projector), read_header(model).get("{arch}.embedding_length")
    widths = {header.get(f"clip.{sense}.projection_dim") for sense in ("vision", "audio")}
    # Older LLaVA projectors give the width of the vision tower's own head.
    old = header.get("clip.has_llava_projector") or not any(widths)
    return header.architecture == "clip" and bool(old or width in widths)


def _check_gguf(files: Sequence[Path]) -> None:
    headers = [read_header(file) for file in files]
    first = headers[0]
    if (parts := first.get("split.count") or 1) != len(files):
        raise InvalidModel(
            f"{first.path} is one of {parts} parts.",
            "Keep the parts together, with their names ending like -00001-of-00002.gguf.",
        )
    if not any(header.tensors for header in headers):
        beside = builds([child.name for child in first.path.parent.glob("*")], "pte")
        raise InvalidModel(
            f"{first.path} holds a vocabulary but no weights.",
            f"The model is {beside[0]}." if beside else "Choose a GGUF of the whole model.",
        )
    # llama.cpp aborts on these, where it would return an error for most faults.
    for key, most in (("block_count", 512), ("embedding_length", 2**20)):
        if not isinstance(value := first.get(f"{{arch}}.{key}", 1), int) or not 0 < value <= most:
            raise InvalidModel(f"{first.path} has an impossible {key}.", "Fetch it again.")
    if first.architecture == "clip" or first.get("general.type") == "adapter":
        raise InvalidModel(
            f"{first.path} is a projector or an adapter, not a language model.",
            "Name the model's main GGUF.",
        )


def _check_ir(graph: Path) -> None:
    again = "Download or export the model again."
    constants = []
    try:
        for _, node in ElementTree.iterparse(graph):
            if node.tag == "data" and "offset" in node.attrib and "size" in node.attrib:
                constants.append(int(node.attrib["offset"]) + int(node.attrib["size"]))
            # The whole tree is half a million objects, and Python's heap would not shrink again.
            node.clear()
    except (ElementTree.ParseError, ValueError) as error:
        raise InvalidModel(f"{graph} is damaged ({error}).", again) from None
    data = graph.with_suffix(".bin")
    if constants and (not data.is_file() or data.stat().st_size < max(constants)):
        raise InvalidModel(f"{data} is missing or truncated.", again)


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, or nothing if it has no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"{path} is not valid JSON ({error}).", "Fetch it again.") from None
    if not isinstance(value, dict):
        raise InvalidModel(f"{path} is not a JSON object.", "Fetch it again.")
    return value
