"""Telling a GGUF model from the drafts, projectors and importance matrices that come with it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from infermux.core.errors import InvalidModel, did_you_mean, quote
from infermux.weights.formats.gguf_header import GgufHeader
from infermux.weights.formats.names import SHARD, files_ending, shard_names

DRAFT = "a draft for speculative decoding"
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])"
)
_PREFERRED_QUANTS = ("q4_k_m", "q4_0", "q4_k_s", "q5_k_m", "q6_k", "q8_0")
_DRAFT_WORDS = "mtp|eagle3|dflash|dspark"
# A draft's file or folder name starts with one of those words. Elsewhere in a name, the word is
# only a hint: a full model often mentions its MTP head, or the imatrix it was quantised with.
_DRAFT_OR_IMATRIX = re.compile(rf"(^|/)(({_DRAFT_WORDS})[-_./]|imatrix[^/]*$)")
_HINT_WORD = re.compile(rf"(?<![a-z0-9])({_DRAFT_WORDS}|draft|imatrix)(?![a-z0-9])")
_DRAFT_ARCHITECTURES = re.compile(rf"({_DRAFT_WORDS})\b.*|.*[-_](assistant|mtp)")
# Gemma 4's audio encoder gives worse results in F16 than in BF16.
_WANTS_BF16_PROJECTOR = re.compile(r"gemma[-_]?4(?![0-9b])")
# The smallest quantisation of a model has over a tenth of the bytes of its largest.
_MIN_QUANT_SIZE_RATIO = 0.1
_MTP_HEAD = re.compile(r"(^|/)mtp[-_./]")
# A larger head is used only if `draft` names it, since its memory may be worth more to the model.
_MAX_HEAD_SIZE_RATIO = 1 / 8


def not_a_model(header: GgufHeader) -> str | None:
    """Say what a GGUF is, given its first shard's header, or return None for a language model."""
    kind = header.get("general.type")
    if header.architecture == "clip" or kind in ("adapter", "mmproj"):
        return "a projector or an adapter"
    if kind == "imatrix":
        return "an importance matrix"
    # One family's drafts have the full model's header, but only its last block.
    names = [tensor.name for tensor in header.tensors]
    has_first_block = header.get("split.count") or any(name.startswith("blk.0.") for name in names)
    is_only_mtp_head = header.get("{arch}.nextn_predict_layers") and not has_first_block
    is_draft = is_only_mtp_head or _DRAFT_ARCHITECTURES.fullmatch(header.architecture)
    return DRAFT if is_draft else None


def first_shards(names: Iterable[str]) -> list[str]:
    found = files_ending(names, ".gguf")
    return [name for name in found if shard_names(name)[0] == name and not _is_projector(name)]


def may_be_models(names: Iterable[str]) -> list[str]:
    """List the first shards whose names do not mark them as drafts or importance matrices."""
    return [name for name in first_shards(names) if not _DRAFT_OR_IMATRIX.search(name.lower())]


def models_among(names: Iterable[str], sizes: Mapping[str, int]) -> list[str]:
    """List the GGUFs that are models, judging by their names and by any sizes that are known."""
    found = may_be_models(names)
    size = {name: sum(sizes.get(part, 0) for part in shard_names(name)) for name in found}
    hinted = [name for name in found if _HINT_WORD.search(name.lower())]
    if plain := [name for name in found if name not in hinted]:
        # An unquantised draft of a small model is as large as a third of the model.
        min_size = min(size[name] for name in plain) / 2 or float("inf")
    else:
        min_size = max(size.values(), default=0) * _MIN_QUANT_SIZE_RATIO / 2
    return [name for name in found if name not in hinted or size[name] >= min_size]


def quant_of(name: str) -> str | None:
    """Return the quantization that a name has, in lower case."""
    found = _QUANT.findall(name.lower())
    return str(found[-1]) if found else None


def pick_quant(names: list[str], tag: str | None, where: str) -> str:
    def label(name: str) -> str:
        return quant_of(name) or PurePosixPath(name).stem.lower()

    if not tag:
        ranks = {quant: rank for rank, quant in enumerate(_PREFERRED_QUANTS)}
        return min(names, key=lambda name: (ranks.get(label(name), len(ranks)), len(name)))
    wanted = tag.lower(), f"{tag.lower()}_moe"
    if not (matches := [n for n in names if label(n) in wanted or _ends_with_tag(n, tag)]):
        raise InvalidModel(
            f"{where} has no GGUF tagged {quote(tag)}.",
            did_you_mean(tag, {label(name).upper() for name in names}),
        )
    return min(matches, key=len)


def _ends_with_tag(name: str, tag: str) -> bool:
    ending = rf"(^|[-./]){re.escape(tag.removesuffix('.gguf'))}\.gguf$"
    return bool(re.search(ending, SHARD.sub("", name), re.IGNORECASE))


def asks_for_a_draft(tag: str | None) -> bool:
    return bool(_HINT_WORD.search((tag or "").lower()))


def projector_of(model: str, models: Iterable[str], names: Iterable[str]) -> str | None:
    """Pick the projector named after `model`, or any one if all `models` are of its family."""
    best = "bf16" if _WANTS_BF16_PROJECTOR.search(model.lower()) else "f16"

    def rank(name: str) -> tuple[bool, bool, int, str]:
        return best not in name.lower(), "f16" not in name.lower(), len(name), name

    found = list(filter(_is_projector, files_ending(names, ".gguf")))
    return min(_made_for(model, models, found), key=rank, default=None)


def mtp_head_of(
    model: str, models: Iterable[str], names: Iterable[str], sizes: Mapping[str, int]
) -> str | None:
    """Pick the smallest MTP head that goes with `model`, if it is small beside the model."""
    limit = sum(sizes.get(part, 0) for part in shard_names(model)) * _MAX_HEAD_SIZE_RATIO
    found = [
        name
        for name in first_shards(names)
        if _MTP_HEAD.search(name.lower()) and 0 < sizes.get(name, 0) <= limit
        if len(shard_names(name)) == 1
    ]
    return min(_made_for(model, models, found), key=lambda name: (sizes[name], name), default=None)


def _made_for(model: str, models: Iterable[str], companions: list[str]) -> list[str]:
    """List the companions named after `model`, or all of them if all `models` are of its family."""

    def family(name: str) -> str:
        stem = _HINT_WORD.sub("", _QUANT.sub("", SHARD.sub("", PurePosixPath(name).name.lower())))
        return re.sub(r"mmproj|\.gguf$|\b(model|ud)\b|[^a-z0-9]", "", stem)

    named = [name for name in companions if family(name) == family(model)]
    is_only_family = {family(name) for name in models} <= {family(model)}
    return named or (companions if is_only_family else [])


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()
