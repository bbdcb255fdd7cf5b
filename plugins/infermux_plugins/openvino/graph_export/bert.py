"""BERT, RoBERTa and MPNet, which most embedders and rerankers are."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from openvino import opset13 as op

from infermux.sdk import QUICK_GRAPH
from infermux_plugins.openvino.graph_export import int8
from infermux_plugins.openvino.graph_export.layers import (
    Checkpoint,
    Node,
    attention,
    count_from,
    gelu,
    parameter,
    save,
    size_of,
    split_heads,
)

# A layer's query, key, value, output and first norm.
_BERT = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
_MPNET = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")
# The attention bias for padding. It stays finite in a GPU's 16-bit floats.
_MASKED = np.float32(-30_000)


def write_encoder(
    weights: Checkpoint, config: dict[str, Any], target: Path, *, exact: bool
) -> None:
    """Write the graph, and for an embedder an INT8 one for CPUs if its vectors nearly match."""
    _write(weights, config, plain := target / "openvino_model.xml", _feed_forward)
    if not exact and "ForSequenceClassification" not in str(config.get("architectures")):
        (quick := target / QUICK_GRAPH).parent.mkdir()
        _write(weights, config, quick, int8.feed_forward)
        max_length = config["max_position_embeddings"] - 2
        if not int8.agrees(quick, plain, target / "tokenizer.json", max_length):
            shutil.rmtree(quick.parent)


def _feed_forward(weights: Checkpoint, states: Node, _norm: str, up: str, down: str) -> Node:
    return weights.linear(gelu(weights.linear(states, up)), down)


def _write(
    weights: Checkpoint,
    config: dict[str, Any],
    file: Path,
    feed_forward: Callable[[Checkpoint, Node, str, str, str], Node],
) -> None:
    kind, epsilon = config["model_type"], config.get("layer_norm_eps", 1e-12)
    inputs = [parameter(name, [-1, -1], np.int64) for name in ("input_ids", "attention_mask")]
    ids, present = inputs
    positions = count_from(np.int64(0), size_of(ids, 1))
    # RoBERTa's and MPNet's positions start after the padding token's id.
    first = np.int64(0 if kind == "bert" else config.get("pad_token_id", 1) + 1)
    states = op.add(
        weights.look_up(ids, "embeddings.word_embeddings"),
        weights.look_up(op.add(positions, first), "embeddings.position_embeddings"),
    )
    if kind != "mpnet":
        types = np.int64(0)
        if kind == "bert" and config.get("type_vocab_size", 2) > 1:
            inputs.append(types := parameter("token_type_ids", [-1, -1], np.int64))
        states = op.add(states, weights.look_up(types, "embeddings.token_type_embeddings"))
    states = weights.norm(states, "embeddings.LayerNorm", epsilon)

    absent = op.subtract(np.float32(1), op.convert(present, np.float32))
    mask = op.unsqueeze(op.multiply(absent, _MASKED), [1, 2])
    if kind == "mpnet":
        mask = op.add(
            mask, _relative_position_bias(weights, positions, config["max_position_embeddings"])
        )
    heads, parts = config["num_attention_heads"], _MPNET if kind == "mpnet" else _BERT
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        *qkv, out, norm = (f"{layer}.attention.{part}" for part in parts)
        query, key, value = (split_heads(weights.linear(states, name), heads) for name in qkv)
        mixed = weights.linear(attention(query, key, value, mask, layer), out)
        states = weights.norm(op.add(mixed, states), norm, epsilon)
        up, down = f"{layer}.intermediate.dense", f"{layer}.output.dense"
        fed = feed_forward(weights, states, norm, up, down)
        states = weights.norm(op.add(fed, states), f"{layer}.output.LayerNorm", epsilon)

    name = "last_hidden_state"
    if "ForSequenceClassification" in str(config.get("architectures")):
        pooler, head = ("pooler.dense", "classifier")
        if kind != "bert":
            pooler, head = "classifier.dense", "classifier.out_proj"
        pooled = op.tanh(weights.linear(op.gather(states, 0, 1), pooler))
        states, name = weights.linear(pooled, head), "logits"
    save(file, states, name, inputs)


def _relative_position_bias(weights: Checkpoint, positions: Node, max_length: int) -> Node:
    """MPNet has 16 buckets each way: eight for exact distances, and eight log-spaced up to 128."""
    offsets = np.arange(-max_length, max_length + 1)
    distances = np.abs(offsets)
    wide = 8 + (np.log(np.maximum(distances, 8) / 8) / np.log(16) * 8 + 1e-6).astype(np.int64)
    buckets = np.where(distances < 8, distances, np.minimum(wide, 15)) + 16 * (offsets > 0)
    by_offset = weights.array("encoder.relative_attention_bias.weight")[buckets].T.copy()
    between = op.subtract(op.unsqueeze(positions, 0), op.unsqueeze(positions, 1))
    return op.unsqueeze(op.gather(by_offset, op.add(between, np.int64(max_length)), 1), 0)
