"""Putting a model, its draft model and its snapshots together."""

import contextlib

import structlog
from msgspec import structs

from infermux.sdk import (
    Batcher,
    InvalidModel,
    OutOfMemory,
    Placement,
    Proposer,
    Snapshots,
    Variant,
    read_metadata,
)
from infermux_plugins.llama_builds.binding import library_stamp, loaded
from infermux_plugins.llamacpp.api import lib
from infermux_plugins.llamacpp.draft_model import DraftModel
from infermux_plugins.llamacpp.drafts import DraftKind, draft_kind, with_published_head
from infermux_plugins.llamacpp.memory import checkpoint_bytes
from infermux_plugins.llamacpp.mtp import MtpHead
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options, uses_long_rope

log = structlog.get_logger()


def load_batcher(variant: Variant, placement: Placement, snapshots: Snapshots) -> Batcher:
    assert variant.weights
    options: Options = variant.options
    weights = variant.weights
    where = "borrowed" if placement.peer_addresses else placement.devices[0].kind
    layout = options.kv_type, options.flash_attention, options.swa_full, where
    settings: tuple[object, ...]
    settings = "llamacpp", lib.__version__, layout, uses_long_rope(weights, placement)
    if (binding := loaded().binding).needs_child:
        # Another build of llama.cpp may lay out a saved state in another way.
        settings += (library_stamp(binding.libraries),)
    saved = snapshots.for_model(weights, settings, placement.snapshots)
    drafting = with_published_head(variant)
    kind = draft_kind(drafting, unasked=True) if options.speculate else None
    if placement.peer_addresses and kind != "model":
        # A head would have to be beside the last layer, where no memory is reserved for it.
        kind = None
    with contextlib.ExitStack() as undo:
        mtp = kind == "own-head"
        llama = Llama(weights, options, placement, mtp=mtp, adapters=variant.adapters)
        undo.callback(llama.close)
        try:
            draft = _load_draft(llama, kind, drafting, placement)
        except (InvalidModel, OutOfMemory) as error:
            if drafting is variant:
                raise
            log.warning("the model runs without its MTP head", reason=error.cause)
            draft = None
        if draft:
            undo.callback(draft.close)
        checkpoints = None
        if llama.checkpointed:
            size = checkpoint_bytes(weights, read_metadata(weights), options.kv_type)
            key = settings, "checkpoints"
            checkpoints = snapshots.for_model(weights, key, placement.snapshots, size)
        undo.pop_all()
    return Batcher(llama, saved, checkpoints=checkpoints, speculate=options.speculate, draft=draft)


def _load_draft(
    llama: Llama, kind: DraftKind | None, variant: Variant, placement: Placement
) -> Proposer | None:
    assert variant.weights
    if kind == "own-head":
        return MtpHead(llama, variant.weights, variant.options, None)
    if not (kind and variant.draft):
        return None
    # The draft's memory is all charged to the first card.
    here = placement.local
    first = structs.replace(here, slots=1, devices=here.devices[:1], split=None)
    whole = structs.replace(variant.options, gpu_layers=None)
    if kind == "head":
        return MtpHead(llama, variant.draft, whole, first)
    return DraftModel(Llama(variant.draft, whole, first), llama)
