"""Which kind of speculative decoding a variant has, from its GGUF headers alone."""

import contextlib
from typing import Literal

from msgspec import structs

from infermux.sdk import InvalidModel, Variant, not_a_model, quote, read_header, read_metadata

# A smaller model; an MTP head, in the model's file or in one of its own; or one of the heads that
# read a model's inner layers.
DraftKind = Literal["model", "own-head", "head", "eagle3", "dflash", "dspark"]
_INNER_LAYER_HEADS: tuple[DraftKind, ...] = ("eagle3", "dflash", "dspark")
# Many files have an MTP head that llama.cpp has no graph for, or that needs another way to draft.
_MTP_SUPPORTED = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe", "glm4moe", "deepseek2")
# The architectures whose own head is used even if `draft` is not set.
_MTP_DEFAULT = ("qwen35", "qwen35moe")
# The same, for a head that was published beside the model.
_PUBLISHED_HEAD_DEFAULT = (*_MTP_DEFAULT, "gemma4")
_KV_SHAPE_KEYS = ("key_length", "key_length_swa", "head_count_kv")
# The context and the batch size of an MTP head that has a KV cache of its own.
HEAD_CONTEXT = 2048
HEAD_BATCH = 64


def draft_kind(variant: Variant, *, unasked: bool = False) -> DraftKind | None:
    """Return the kind of draft. With `unasked`, a model's own head needs no `draft`. Blocks."""
    assert variant.weights
    model = read_header(variant.weights.path)
    has_head = model.architecture in _MTP_SUPPORTED and _has_head(variant)
    if not variant.draft:
        return "own-head" if unasked and has_head and model.architecture in _MTP_DEFAULT else None
    if variant.draft.path.samefile(variant.weights.path):
        if not has_head:
            cause = "`draft` names the model itself, which has no MTP head that llama.cpp can run."
            raise InvalidModel(cause, "Name a draft file or a smaller model, or remove `draft`.")
        return "own-head"
    draft = read_header(variant.draft.path)
    if (what := not_a_model(draft)) is None:
        return "model"
    if "draft" not in what:
        raise InvalidModel(f"`draft` names {what}.", "Name a draft file or a smaller model.")
    for kind in _INNER_LAYER_HEADS:
        if draft.architecture.startswith(kind):
            return kind
    sizes = [f"{{arch}}.attention.{key}" for key in _KV_SHAPE_KEYS]
    width = draft.get("{arch}.embedding_length_out") or draft.get("{arch}.embedding_length")
    ours, theirs = (read_metadata(weights) for weights in (variant.draft, variant.weights))
    if (
        draft.architecture.removesuffix("-assistant") != model.architecture
        or (width, ours.vocabulary_size) != (theirs.hidden_size, theirs.vocabulary_size)
        or any(_layer_values(draft.get(key)) != _layer_values(model.get(key)) for key in sizes)
    ):
        cause = f"The MTP head {quote(variant.draft.path.name)} was made for another model."
        raise InvalidModel(cause, "Set `draft` to the one that is published with this model.")
    return "head"


def with_published_head(variant: Variant) -> Variant:
    """Make the head that came with a model its `draft`, if it has no other, and the head suits."""
    assert variant.weights
    head = variant.weights.mtp_head
    is_known = head and read_header(variant.weights.path).architecture in _PUBLISHED_HEAD_DEFAULT
    if not (head and is_known) or draft_kind(variant, unasked=True):
        return variant
    weights = structs.replace(variant.weights, path=head, files=(head,), projector=None)
    drafting = structs.replace(variant, draft=weights)
    with contextlib.suppress(InvalidModel):
        if draft_kind(drafting) == "head":
            return drafting
    return variant


def _has_head(variant: Variant) -> bool:
    """Look for the head's tensors too, since some publishers drop them and keep its count."""
    assert variant.weights
    headers = [read_header(file) for file in variant.weights.files]
    tensors = (tensor.name for header in headers for tensor in header.tensors)
    count = headers[0].get("{arch}.nextn_predict_layers")
    return count == 1 and any(".nextn.eh_proj" in name for name in tensors)


def _layer_values(field: object) -> set[object]:
    """A field may have one value, or one for each layer."""
    return set(field) if isinstance(field, list | tuple) else {field}
