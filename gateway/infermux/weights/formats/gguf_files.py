"""Telling a GGUF model from the drafts, projectors and importance matrices that come with it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from infermux.core.errors import InvalidModel, did_you_mean, quote
from infermux.weights.formats.gguf_header import GgufHeader
from infermux.weights.formats.names import SHARD, files_ending, shard_names

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])"
)
_BEST_QUANTS = ("q4_k_m", "q4_0", "q4_k_s", "q5_k_m", "q6_k", "q8_0")
_DRAFTS = "mtp|eagle3|dflash|dspark"
# A draft's name, or its folder's, begins with one of those. Anywhere else a word is only a hint:
# a model that has its own MTP head, or was quantised with a matrix, often says so.
_DRAFT = re.compile(rf"(^|/)({_DRAFTS})[-_./]")
_MATRIX = re.compile(r"(^|/)imatrix[^/]*$")
_HINT = re.compile(rf"(?<![a-z0-9])({_DRAFTS}|draft|imatrix)(?![a-z0-9])")
_DRAFT_ARCHITECTURES = re.compile(rf"({_DRAFTS})\b.*|.*[-_](assistant|mtp)")
# Gemma 4's audio encoder gives worse results in F16 than in BF16.
_WANTS_BF16_PROJECTOR = re.compile(r"gemma[-_]?4(?![0-9b])")
# The smallest quantisation of a model has over a tenth of the bytes of its largest.
_SMALLEST_SHARE = 0.1


def not_a_model(header: GgufHeader) -> str | None:
    """What the first file of a GGUF is, if it is not a language model."""
    kind = header.get("general.type")
    if header.architecture == "clip" or kind in ("adapter", "mmproj"):
        return "a projector or an adapter"
    if kind == "imatrix":
        return "an importance matrix"
    # One family's drafts have their model's header, and only its last block.
    names = [tensor.name for tensor in header.tensors]
    headless = not (header.get("split.count") or any(name.startswith("blk.0.") for name in names))
    only_head = header.get("{arch}.nextn_predict_layers") and headless
    is_draft = only_head or _DRAFT_ARCHITECTURES.fullmatch(header.architecture)
    return "a draft for speculative decoding" if is_draft else None


def first_shards(names: Iterable[str]) -> list[str]:
    found = files_ending(names, ".gguf")
    return [name for name in found if shard_names(name)[0] == name and not _is_projector(name)]


def may_be_models(names: Iterable[str]) -> list[str]:
    """Those whose names do not rule it out."""
    found = first_shards(names)
    return [n for n in found if not (_DRAFT.search(n.lower()) or _MATRIX.search(n.lower()))]


def models_among(names: Iterable[str], sizes: Mapping[str, int]) -> list[str]:
    """By their names, and by whichever of their sizes are known."""
    found = may_be_models(names)
    size = {name: sum(sizes.get(part, 0) for part in shard_names(name)) for name in found}
    hinted = [name for name in found if _HINT.search(name.lower())]
    if plain := [name for name in found if name not in hinted]:
        # An unquantised draft of a small model is as large as a third of the model.
        least = min(size[name] for name in plain) / 2 or float("inf")
    else:
        least = max(size.values(), default=0) * _SMALLEST_SHARE / 2
    return [name for name in found if name not in hinted or size[name] >= least]


def pick_quant(names: list[str], tag: str | None, where: str) -> str:
    def label(name: str) -> str:
        found = _QUANT.findall(name.lower())
        return str(found[-1]) if found else PurePosixPath(name).stem.lower()

    if not tag:
        ranks = {quant: rank for rank, quant in enumerate(_BEST_QUANTS)}
        return min(names, key=lambda name: (ranks.get(label(name), len(ranks)), len(name)))
    wanted = tag.lower(), f"{tag.lower()}_moe"
    if not (matches := [n for n in names if label(n) in wanted or _is_named(n, tag)]):
        raise InvalidModel(
            f"{where} has no GGUF tagged {quote(tag)}.",
            did_you_mean(tag, {label(name).upper() for name in names}),
        )
    return min(matches, key=len)


def _is_named(name: str, tag: str) -> bool:
    ending = rf"(^|[-./]){re.escape(tag.removesuffix('.gguf'))}\.gguf$"
    return bool(re.search(ending, SHARD.sub("", name), re.IGNORECASE))


def asks_for_a_draft(tag: str | None) -> bool:
    return bool(_HINT.search((tag or "").lower()))


def projector_of(model: str, models: Iterable[str], names: Iterable[str]) -> str | None:
    """The one that is named for the model, or any if no other model could be its owner."""

    def family(name: str) -> str:
        stem = _HINT.sub("", _QUANT.sub("", SHARD.sub("", PurePosixPath(name).name.lower())))
        return re.sub(r"mmproj|\.gguf$|\b(model|ud)\b|[^a-z0-9]", "", stem)

    found = list(filter(_is_projector, files_ending(names, ".gguf")))
    named = [name for name in found if family(name) == family(model)]
    alone = {family(name) for name in models} <= {family(model)}
    best = "bf16" if _WANTS_BF16_PROJECTOR.search(model.lower()) else "f16"

    def rank(name: str) -> tuple[bool, bool, int, str]:
        return best not in name.lower(), "f16" not in name.lower(), len(name), name

    return min(named or found * alone, key=rank, default=None)


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()
