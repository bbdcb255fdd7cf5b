"""Whisper, laid out as OpenVINO GenAI's pipeline expects it."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as op
from openvino.op.util import Variable, VariableInfo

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
from infermux_plugins.openvino.graph_export.tokenizer import write_tokenizer

_EPSILON = 1e-5


def write_whisper(weights: Checkpoint, config: dict[str, Any], folder: Path, target: Path) -> None:
    _write_encoder(weights, config, target)
    _write_decoder(weights, config, target)
    write_tokenizer(folder, target)


def _write_encoder(weights: Checkpoint, config: dict[str, Any], target: Path) -> None:
    heads = config["encoder_attention_heads"]
    shape = [-1, config["num_mel_bins"], 2 * config["max_source_positions"]]
    states = features = parameter("input_features", shape, np.float32)
    for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
        states = op.convolution(states, weights.array(f"{name}.weight"), [stride], [1], [1], [1])
        states = gelu(op.add(states, weights.array(f"{name}.bias")[None, :, None]))
    positions = weights.array("encoder.embed_positions.weight")
    states = op.add(op.transpose(states, [0, 2, 1]), positions)
    for index in range(config["encoder_layers"]):
        name = f"encoder.layers.{index}.self_attn"
        normed = weights.norm(states, f"{name}_layer_norm", _EPSILON)
        projections = (weights.linear(normed, f"{name}.{part}_proj") for part in "qkv")
        query, key, value = (split_heads(node, heads) for node in projections)
        mixed = weights.linear(attention(query, key, value, None, name), f"{name}.out_proj")
        states = _feed_forward(weights, op.add(states, mixed), f"encoder.layers.{index}")
    states = weights.norm(states, "encoder.layer_norm", _EPSILON)
    save(target / "openvino_encoder_model.xml", states, "last_hidden_state", [features])


def _write_decoder(weights: Checkpoint, config: dict[str, Any], target: Path) -> None:
    """The decoder's KV cache is in variables, which the pipeline resets for each audio window."""
    heads, width = config["decoder_attention_heads"], config["d_model"]
    ids = parameter("input_ids", [-1, -1], np.int64)
    encoded = parameter("encoder_hidden_states", [-1, -1, width], np.float32)
    beams = parameter("beam_idx", [-1], np.int32)
    sinks = []

    def variable(name: str) -> Any:
        info = VariableInfo()
        info.data_shape = openvino.PartialShape([-1, heads, -1, width // heads])
        info.data_type, info.variable_id = openvino.Type.f32, f"past_key_values.{name}"
        return Variable(info)

    def projected(node: Node, name: str) -> Node:
        return split_heads(weights.linear(node, f"{name}_proj"), heads)

    layers = [f"decoder.layers.{index}" for index in range(config["decoder_layers"])]
    sizes = op.concat([size_of(ids, [0]), np.array([heads, 0, width // heads])], 0)
    empty_cache = op.broadcast(np.float32(0), sizes)
    caches = {name: variable(name) for n in layers for name in (f"{n}.self_attn.{p}" for p in "kv")}
    pasts = {name: op.gather(op.read_value(empty_cache, v), beams, 0) for name, v in caches.items()}

    start, count = size_of(next(iter(pasts.values())), 2), size_of(ids, 1)
    positions, seen = count_from(start, count), count_from(np.int64(0), op.add(start, count))
    later = op.greater(op.unsqueeze(seen, 0), op.unsqueeze(positions, 1))
    mask = op.unsqueeze(op.select(later, np.float32(-np.inf), np.float32(0)), [0, 1])
    # The pipeline reads cross-attention scores where a mask is added, so add one of zeros.
    mask_shape = op.concat([np.ones(3, np.int64), size_of(encoded, [1])], 0)
    no_mask = op.broadcast(np.float32(0), mask_shape)
    table = weights.matrix("decoder.embed_tokens")
    states = op.add(op.gather(table, ids, 0), weights.look_up(positions, "decoder.embed_positions"))
    for layer in layers:
        # For word timestamps, the pipeline finds cross-attention by this name.
        for name in (f"{layer}.self_attn", f"{layer}.encoder_attn"):
            normed, pair = weights.norm(states, f"{name}_layer_norm", _EPSILON), []
            for part in (f"{name}.k", f"{name}.v"):
                if cache := caches.get(part):
                    pair.append(op.concat([pasts[part], projected(normed, part)], 2))
                else:
                    pair.append(op.read_value(projected(encoded, part), cache := variable(part)))
                sinks.append(op.assign(pair[-1], cache))
            own = mask if name.endswith("self_attn") else no_mask
            mixed = attention(projected(normed, f"{name}.q"), pair[0], pair[1], own, name)
            states = op.add(states, weights.linear(mixed, f"{name}.out_proj"))
        states = _feed_forward(weights, states, layer)
    states = weights.norm(states, "decoder.layer_norm", _EPSILON)
    tied = "proj_out.weight" not in weights
    logits = weights.linear(states, "decoder.embed_tokens" if tied else "proj_out")
    save(target / "openvino_decoder_model.xml", logits, "logits", [ids, encoded, beams], sinks)


def _feed_forward(weights: Checkpoint, states: Node, layer: str) -> Node:
    normed = weights.norm(states, f"{layer}.final_layer_norm", _EPSILON)
    hidden = gelu(weights.linear(normed, f"{layer}.fc1"))
    return op.add(states, weights.linear(hidden, f"{layer}.fc2"))
