"""What kind of draft a variant has, from the headers alone."""

from typing import Literal

from infermux.sdk import InvalidModel, Variant, not_a_model, quote, read_header, read_metadata

# A smaller model; an MTP head, in the model's file or in one of its own; or one of the heads that
# read a model's inner layers.
Kind = Literal["model", "own-head", "head", "eagle3", "dflash", "dspark"]
_READ_LAYERS: tuple[Kind, ...] = ("eagle3", "dflash", "dspark")
# Many files have an MTP head that llama.cpp has no graph for, or that needs another way to draft.
_OWN_HEADS = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe", "glm4moe", "deepseek2")
# Those whose head drafts without being asked to.
_BY_DEFAULT = ("qwen35", "qwen35moe")
_CACHE_SHAPE = ("key_length", "key_length_swa", "head_count_kv")
# The tokens that a head with a cache of its own attends to, and that it is given in one batch.
HEAD_CONTEXT, HEAD_BATCH = 2048, 64


def draft_kind(variant: Variant, *, unasked: bool = False) -> Kind | None:
    """With `unasked`, a model's own head counts even if `draft` does not name the model. Blocks."""
    assert variant.weights
    model = read_header(variant.weights.path)
    has_head = model.architecture in _OWN_HEADS and _has_head(variant)
    if not variant.draft:
        return "own-head" if unasked and has_head and model.architecture in _BY_DEFAULT else None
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
    for kind in _READ_LAYERS:
        if draft.architecture.startswith(kind):
            return kind
    sizes = [f"{{arch}}.attention.{key}" for key in _CACHE_SHAPE]
    width = draft.get("{arch}.embedding_length_out") or draft.get("{arch}.embedding_length")
    ours, theirs = (read_metadata(weights) for weights in (variant.draft, variant.weights))
    if (
        draft.architecture.removesuffix("-assistant") != model.architecture
        or (width, ours.vocabulary_size) != (theirs.hidden_size, theirs.vocabulary_size)
        or any(_values(draft.get(key)) != _values(model.get(key)) for key in sizes)
    ):
        cause = f"The MTP head {quote(variant.draft.path.name)} was made for another model."
        raise InvalidModel(cause, "Set `draft` to the one that is published with this model.")
    return "head"


def _has_head(variant: Variant) -> bool:
    """Some publishers leave the head's tensors out, and keep its count."""
    assert variant.weights
    headers = [read_header(file) for file in variant.weights.files]
    tensors = (tensor.name for header in headers for tensor in header.tensors)
    count = headers[0].get("{arch}.nextn_predict_layers")
    return count == 1 and any(".nextn.eh_proj" in name for name in tensors)


def _values(field: object) -> set[object]:
    """A field may have one value, or one for each layer."""
    return set(field) if isinstance(field, list | tuple) else {field}
