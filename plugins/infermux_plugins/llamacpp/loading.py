"""Putting a model, its draft model and its snapshots together."""

import llama_cpp
from msgspec import structs

from infermux.sdk import Placement, Snapshots, Variant
from infermux_plugins.llamacpp.batcher import Batcher
from infermux_plugins.llamacpp.drafting import DraftModel
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options, long_rope


def load_batcher(variant: Variant, placement: Placement, snapshots: Snapshots) -> Batcher:
    assert variant.weights
    options: Options = variant.options
    layout = options.kv_type, options.flash_attention, options.swa_full, placement.devices[0].kind
    settings = "llamacpp", llama_cpp.__version__, layout, long_rope(variant.weights, placement)
    saved = snapshots.for_model(variant.weights, settings, placement.snapshots)
    llama, draft = Llama(variant.weights, options, placement), None
    try:
        if variant.draft:
            # It is charged to the first card, whole.
            first = structs.replace(placement, slots=1, devices=placement.devices[:1], split=None)
            whole = structs.replace(options, gpu_layers=None)
            draft = DraftModel(Llama(variant.draft, whole, first), llama)
    except BaseException:
        llama.close()
        raise
    return Batcher(llama, saved, speculate=options.speculate, draft=draft)
