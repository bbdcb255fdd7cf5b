"""A made-up Llama of one layer, whose logits NumPy can work out, for testing a build."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Array = NDArray[np.float64]
_WIDTH, _HEAD, _HIDDEN = 128, 64, 256
_MARKERS, _BYTES, _WORDS = 3, 256, 61
_EPSILON, _ROPE_BASE = 1e-5, 10_000.0
# Long enough that llama.cpp multiplies matrices, and on a card too.
PROMPT = tuple(_MARKERS + _BYTES + position * 7 % _WORDS for position in range(40))
# llama.cpp rounds activations to 8 bits, which moves a log probability by a few hundredths.
TOLERANCE = 0.25
# Each matrix's type, rows and columns. There are kernels of their own for each type.
_MATRICES = {
    "token_embd": (Type.F32, _MARKERS + _BYTES + _WORDS, _WIDTH),
    "blk.0.attn_q": (Type.Q8_0, _WIDTH, _WIDTH),
    "blk.0.attn_k": (Type.F16, _WIDTH, _WIDTH),
    "blk.0.attn_v": (Type.Q8_0, _WIDTH, _WIDTH),
    "blk.0.attn_output": (Type.Q4_0, _WIDTH, _WIDTH),
    "blk.0.ffn_gate": (Type.Q4_0, _HIDDEN, _WIDTH),
    "blk.0.ffn_up": (Type.Q8_0, _HIDDEN, _WIDTH),
    "blk.0.ffn_down": (Type.Q8_0, _WIDTH, _HIDDEN),
    "output": (Type.Q8_0, _MARKERS + _BYTES + _WORDS, _WIDTH),
}


def write_model(path: Path) -> Array:
    """Write the GGUF. Gives the log probability of each token after `PROMPT`."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_head_count(_WIDTH // _HEAD)
    writer.add_layer_norm_rms_eps(_EPSILON)
    writer.add_rope_freq_base(_ROPE_BASE)
    writer.add_tokenizer_model("llama")
    spelt = [f"<0x{byte:02X}>" for byte in range(_BYTES)] + [f"w{n}" for n in range(_WORDS)]
    writer.add_token_list(["<unk>", "<s>", "</s>", *spelt])
    kinds = gguf.TokenType
    markers = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
    writer.add_token_types(markers + [kinds.BYTE] * _BYTES + [kinds.NORMAL] * _WORDS)
    weights = {}
    for name, (kind, rows, columns) in _MATRICES.items():
        values = random.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        if name == "output":
            # The likeliest tokens are then words, and their logits lie far apart.
            values[: _MARKERS + _BYTES] = 0
            values *= 2
        stored = gguf.quants.quantize(values, kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
        weights[name.removeprefix("blk.0.")] = gguf.quants.dequantize(stored, kind).astype(float)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return log_softmax(_last_logits(weights))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _last_logits(weights: dict[str, Array]) -> Array:
    embedded = weights["token_embd"][list(PROMPT)]
    queries, keys, values = (
        (_normalized(embedded) @ weights[f"attn_{part}"].T).reshape(len(PROMPT), -1, _HEAD)
        for part in "qkv"
    )
    scores = np.einsum("hd,thd->ht", _rotated(queries)[-1], _rotated(keys)) / _HEAD**0.5
    attended = np.einsum("ht,thd->hd", np.exp(log_softmax(scores)), values)
    state = embedded[-1] + weights["attn_output"] @ attended.ravel()
    gate, up = (weights[f"ffn_{part}"] @ _normalized(state) for part in ("gate", "up"))
    state += weights["ffn_down"] @ (gate / (1 + np.exp(-gate)) * up)
    return weights["output"] @ _normalized(state)


def _normalized(states: Array) -> Array:
    return np.asarray(states / np.sqrt(np.mean(states**2, axis=-1, keepdims=True) + _EPSILON))


def _rotated(heads: Array) -> Array:
    """llama.cpp's rotary embedding turns each pair of neighbours, as one complex number."""
    angles = np.outer(np.arange(len(PROMPT)), _ROPE_BASE ** (-np.arange(0, _HEAD, 2) / _HEAD))
    return np.asarray(heads.view(complex) * np.exp(1j * angles)[:, None]).view(float)
