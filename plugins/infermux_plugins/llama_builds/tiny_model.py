"""A random one-layer Llama whose logits NumPy can compute, for testing a build."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Array = NDArray[np.float64]
_WIDTH, _HEAD_DIM, _FFN_WIDTH = 128, 64, 256
_SPECIAL_TOKENS, _BYTE_TOKENS, _WORD_TOKENS = 3, 256, 61
_FIRST_WORD_ID = _SPECIAL_TOKENS + _BYTE_TOKENS
_VOCABULARY = _FIRST_WORD_ID + _WORD_TOKENS
_RMS_EPSILON = 1e-5
_ROPE_BASE = 10_000.0
# Long enough that llama.cpp uses its matrix multiplication kernels, on a GPU too.
PROMPT = tuple(_FIRST_WORD_ID + position * 7 % _WORD_TOKENS for position in range(40))
# llama.cpp rounds activations to 8 bits, which moves a log probability by a few hundredths.
TOLERANCE = 0.25
# Each matrix's type, rows and columns. The types vary because each has its own kernels.
_MATRICES = {
    "token_embd": (Type.F32, _VOCABULARY, _WIDTH),
    "blk.0.attn_q": (Type.Q8_0, _WIDTH, _WIDTH),
    "blk.0.attn_k": (Type.F16, _WIDTH, _WIDTH),
    "blk.0.attn_v": (Type.Q8_0, _WIDTH, _WIDTH),
    "blk.0.attn_output": (Type.Q4_0, _WIDTH, _WIDTH),
    "blk.0.ffn_gate": (Type.Q4_0, _FFN_WIDTH, _WIDTH),
    "blk.0.ffn_up": (Type.Q8_0, _FFN_WIDTH, _WIDTH),
    "blk.0.ffn_down": (Type.Q8_0, _WIDTH, _FFN_WIDTH),
    "output": (Type.Q8_0, _VOCABULARY, _WIDTH),
}


def write_model(path: Path) -> Array:
    """Write the GGUF, and return each token's expected log probability after `PROMPT`."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_FFN_WIDTH)
    writer.add_head_count(_WIDTH // _HEAD_DIM)
    writer.add_layer_norm_rms_eps(_RMS_EPSILON)
    writer.add_rope_freq_base(_ROPE_BASE)
    writer.add_tokenizer_model("llama")
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(_BYTE_TOKENS)]
    words = [f"w{n}" for n in range(_WORD_TOKENS)]
    writer.add_token_list(["<unk>", "<s>", "</s>", *byte_tokens, *words])
    kinds = gguf.TokenType
    markers = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
    writer.add_token_types(markers + [kinds.BYTE] * _BYTE_TOKENS + [kinds.NORMAL] * _WORD_TOKENS)
    weights = {}
    for name, (kind, rows, columns) in _MATRICES.items():
        values = random.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        if name == "output":
            # The likeliest tokens are then words, and their logits lie far apart.
            values[:_FIRST_WORD_ID] = 0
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
        (_normalized(embedded) @ weights[f"attn_{part}"].T).reshape(len(PROMPT), -1, _HEAD_DIM)
        for part in "qkv"
    )
    scores = np.einsum("hd,thd->ht", _rotated(queries)[-1], _rotated(keys)) / _HEAD_DIM**0.5
    attended = np.einsum("ht,thd->hd", np.exp(log_softmax(scores)), values)
    state = embedded[-1] + weights["attn_output"] @ attended.ravel()
    gate, up = (weights[f"ffn_{part}"] @ _normalized(state) for part in ("gate", "up"))
    state += weights["ffn_down"] @ (gate / (1 + np.exp(-gate)) * up)
    return weights["output"] @ _normalized(state)


def _normalized(states: Array) -> Array:
    return np.asarray(states / np.sqrt(np.mean(states**2, axis=-1, keepdims=True) + _RMS_EPSILON))


def _rotated(heads: Array) -> Array:
    """Apply RoPE as llama.cpp does, rotating each pair of neighbours as one complex number."""
    frequencies = _ROPE_BASE ** (-np.arange(0, _HEAD_DIM, 2) / _HEAD_DIM)
    angles = np.outer(np.arange(len(PROMPT)), frequencies)
    return np.asarray(heads.view(complex) * np.exp(1j * angles)[:, None]).view(float)
