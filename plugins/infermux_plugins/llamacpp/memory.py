"""How much memory llama.cpp takes for a model, layer by layer, from its tensors' sizes."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, structs

from infermux.sdk import (
    Layer,
    MemoryEstimate,
    Metadata,
    Offload,
    Weights,
    layer_caches,
    read_header,
    read_metadata,
)
from infermux_plugins.llamacpp.drafts import HEAD_BATCH, HEAD_CONTEXT, DraftKind

_MIB = 2**20
# A GPU runtime's own memory, which llama.cpp does not report.
RUNTIME_BYTES = 300 * _MIB
# An RPC server's own memory on a CPU: the program, and its buffer for arriving tensors.
_RPC_SERVER_BYTES = 48 * _MIB
# The buffers for encoding one image.
_ENCODER_BYTES = 128 * _MIB
KV_BITS = {"f32": 32, "f16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}
# What `--cpu-moe` keeps in system memory.
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
# Embedding tables are only looked up by row, so they are never on a card.
_INPUT_TENSORS = ("token_embd", "per_layer_token_embd", "position_embd", "token_types")
_MAX_CHECKPOINTS = 8


class Settings(Struct, frozen=True, kw_only=True):
    """The settings that change the memory taken, for both `llamacpp` and `llama-server`."""

    kv_type: str = "f16"
    batch: int = 512
    swa_full: bool = False
    # None leaves these to the scheduler.
    gpu_layers: int | None = None
    cpu_experts: int | None = None
    shares: tuple[float, ...] = ()
    # Patterns of the tensors that stay in system memory, and whether the KV cache does.
    cpu_tensors: tuple[str, ...] = ()
    cpu_cache: bool = False
    draft: DraftKind | None = None
    # Copies of a recurrent state for drafts to be rolled back to: in all, and in each slot.
    rollbacks: int = 0
    slot_rollbacks: int = 0
    # For a server, whose slots are not the gateway's.
    slots: int | None = None
    # System memory for checkpoints and saved caches, and for the program itself.
    cache_bytes: int = 0
    process_bytes: int = 0
    # The part of the program's memory that fills only as replies are written.
    growth_bytes: int = 0
    flash_attention: bool = True


class Sizes(NamedTuple):
    memory: MemoryEstimate
    offload: Offload | None


def process_bytes(metadata: Metadata, settings: Settings) -> int:
    """Return the system memory that llama.cpp does not report: the vocabulary, and the program.

    The program's share includes `growth_bytes`.
    """
    return 20 * _MIB + 350 * metadata.vocabulary_size + settings.process_bytes


def checkpoint_size(weights: Weights, metadata: Metadata, kv_type: str) -> int:
    """Return the bytes of one sequence's recurrent state and sliding window."""
    return sum(layer.per_slot for layer in _caches(weights, metadata, Settings(kv_type=kv_type)))


def checkpoint_bytes(weights: Weights, metadata: Metadata, kv_type: str) -> int:
    """Return the bytes to reserve for checkpoints: two conversations' worth, or two if large."""
    size = checkpoint_size(weights, metadata, kv_type)
    size += (32 * metadata.window + 2**14) * bool(size)
    return min(_MAX_CHECKPOINTS * size, max(2 * size, 2**30))


def estimate_for_task(weights: Weights, metadata: Metadata, settings: Settings) -> Sizes:
    """Size a model that embeds or reranks. An input is one batch, and the model is not split."""
    size = sum(file.stat().st_size for file in weights.files)
    layers = metadata.layers + 1
    cpu_layers = 0 if settings.gpu_layers is None else max(layers - settings.gpu_layers, 0)
    on_cpu = size * cpu_layers // layers
    memory = MemoryEstimate(
        fixed=size - on_cpu + _projector_bytes(weights),
        per_token=metadata.hidden_size * 60 + (metadata.context or 0) * 8,
        per_device=RUNTIME_BYTES,
        host=on_cpu + process_bytes(metadata, settings),
    )
    return Sizes(memory, None)


def estimate(
    weights: Weights, metadata: Metadata, settings: Settings, draft: Weights | None = None
) -> Sizes:
    """Size a model that generates. Blocks."""
    tensors = _TensorBytes(weights, metadata, settings)
    caches = _caches(weights, metadata, settings)
    state = _sum(caches, settings.slots)
    # A token of context also has a place in the attention mask of each token in a batch.
    # Without flash attention the mask is 32 bits wide, and so is a score for each head.
    attention = 2 if settings.flash_attention else 4 * (1 + metadata.heads)
    output = Layer(fixed=tensors.output, per_token=attention * settings.batch)
    activations = settings.batch * metadata.hidden_size * 40
    # One buffer serves for a batch's activations and then for its logits.
    scratch = 2 * activations
    last_card = max(4 * settings.batch * metadata.vocabulary_size - scratch, 0) + tensors.tied
    host = tensors.inputs + process_bytes(metadata, settings) + settings.cache_bytes
    projector = Layer(fixed=_projector_bytes(weights))
    drafting, draft_buffers = Layer(), 0
    if settings.draft not in (None, "model"):
        # A head takes its file if it has one, a KV cache, activations, and the hidden states.
        size = sum(file.stat().st_size for file in draft.files) if draft else 0
        size *= settings.draft != "own-head"
        token = max(cache.per_token for cache in caches)
        if settings.slots:
            # A server gives a head the whole context, and the same batch.
            drafting = Layer(fixed=size, per_token=token)
            draft_buffers = max(scratch, 4 * settings.batch * metadata.vocabulary_size)
        else:
            drafting = Layer(fixed=size + token * HEAD_CONTEXT, per_token=2 * HEAD_BATCH)
            draft_buffers = HEAD_BATCH * (80 * metadata.hidden_size + metadata.vocabulary_size)
            host += 4 * metadata.hidden_size * HEAD_CONTEXT
    elif draft and settings.draft:
        # A draft model has one sequence, in a context of the same size.
        alone = Settings(kv_type=settings.kv_type, batch=settings.batch, slots=1, rollbacks=1)
        small = estimate(draft, read_metadata(draft), alone).memory
        drafting = Layer(fixed=small.fixed, per_token=small.per_token)
        draft_buffers = small.per_device - RUNTIME_BYTES
        host += small.host

    layers = [
        _sum([Layer(fixed=tensors.blocks[n], experts=tensors.experts[n]), *cache], settings.slots)
        for n, cache in enumerate([] if settings.cpu_cache else [one] for one in caches)
    ]
    # The CPU has activations too, and the attention mask as it is made.
    in_ram = Layer(fixed=host + tensors.moved + activations, per_token=4 * settings.batch)
    moved = in_ram, state if settings.cpu_cache else Layer()
    partly = settings.gpu_layers is not None and settings.gpu_layers <= len(layers)
    offload = Offload(
        layers=(*layers, structs.replace(output, fixed=output.fixed + last_card)),
        per_card=RUNTIME_BYTES + scratch,
        per_borrowed_cpu=_RPC_SERVER_BYTES + scratch,
        host=_sum(moved),
        first_card=_sum([projector, drafting, Layer(fixed=draft_buffers)]),
        staging=tensors.largest,
        gpu_layers=settings.gpu_layers,
        cpu_experts=settings.cpu_experts,
        shares=settings.shares,
        manual=bool(partly or settings.cpu_experts or tensors.moved or settings.cpu_cache),
    )
    total = _sum([state, output, projector, drafting])
    weights_size = tensors.blocks.total() + tensors.experts.total() + tensors.moved
    memory = MemoryEstimate(
        fixed=total.fixed + weights_size + activations,
        per_slot=total.per_slot,
        per_token=total.per_token,
        per_device=RUNTIME_BYTES + scratch - activations + last_card + draft_buffers,
        host=host,
        measurable=True,
        cpu_growth=settings.cache_bytes + settings.growth_bytes,
    )
    return Sizes(memory, offload)


def _projector_bytes(weights: Weights) -> int:
    return weights.projector.stat().st_size + _ENCODER_BYTES if weights.projector else 0


def _sum(parts: Iterable[Layer], slots: int | None = None) -> Layer:
    """Add sizes up. If the number of `slots` is given, their bytes count as fixed."""
    fields = map(sum, zip(*map(structs.astuple, (Layer(), *parts)), strict=True))
    fixed, experts, per_slot, per_token = fields
    if slots:
        fixed, per_slot = fixed + per_slot * slots, 0
    return Layer(fixed=fixed, experts=experts, per_slot=per_slot, per_token=per_token)


def _caches(weights: Weights, metadata: Metadata, settings: Settings) -> list[Layer]:
    """Size each block's KV cache, and its recurrent state, which is always float32."""
    found, layers = [], layer_caches(read_header(weights.path))
    spare = settings.rollbacks * any(layer.state for layer in layers)
    for layer in layers:
        token = int(layer.kv * KV_BITS[settings.kv_type] / 8)
        if layer.sliding and not settings.swa_full:
            window = token * metadata.window
            found.append(Layer(fixed=token * settings.batch + window * spare, per_slot=window))
        else:
            state = 4 * layer.state
            per_slot = state * (1 + settings.slot_rollbacks)
            found.append(Layer(fixed=state * spare, per_token=token, per_slot=per_slot))
    return found


class _TensorBytes:
    """The bytes of a model's tensors, by where llama.cpp puts them."""

    def __init__(self, weights: Weights, metadata: Metadata, settings: Settings) -> None:
        headers = [read_header(file) for file in weights.files]
        sizes = {tensor.name: tensor.size for header in headers for tensor in header.tensors}
        self.blocks, self.experts = Counter[int](), Counter[int]()
        # `moved` is what the user keeps off the cards. `largest` is the largest tensor of a block.
        self.inputs = self.output = self.moved = self.largest = 0
        # With no output matrix, the last card gets a copy of the embeddings.
        self.tied = 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)
        # An MTP block is loaded only if it is to draft.
        drafts = headers[0].get("{arch}.nextn_predict_layers", 0) * (settings.draft != "own-head")
        for name, size in sizes.items():
            block = re.match(r"blk\.(\d+)\.", name)
            if name.partition(".")[0] in _INPUT_TENSORS:
                self.inputs += size
            elif block and int(block[1]) >= metadata.layers - drafts:
                continue
            elif any(re.search(pattern, name) for pattern in settings.cpu_tensors):
                self.moved += size
            elif block:
                (self.experts if re.search(EXPERTS, name) else self.blocks)[int(block[1])] += size
            elif name.startswith("per_layer_"):
                self.blocks[0] += size
            else:
                self.output += size
            self.largest = max(self.largest, size * bool(block))
        # A type that is newer than the gguf package has no known size.
        if 0 in sizes.values():
            rest = sum(file.stat().st_size for file in weights.files) - sum(sizes.values())
            for number in range(metadata.layers):
                self.blocks[number] += rest // metadata.layers
