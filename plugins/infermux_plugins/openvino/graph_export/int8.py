"""An encoder's feed-forward layers, which are two thirds of its work, in 8-bit arithmetic.

Each token has a scale of its own, so a text's vector does not depend on its batch. The products are
1x1 convolutions: without VNNI, OpenVINO's 8-bit MatMul is no quicker than its 32-bit one.
"""

from pathlib import Path

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import opset13 as op

from infermux.sdk.unstable import compile_tokenizer
from infermux_plugins.openvino.graph_export.layers import Checkpoint, Node, gelu, quantized

Array = NDArray[np.float32]
# AVX2 adds two products in 16 bits, which weights of more than seven bits would overflow.
_MAX_WEIGHT = 63
# GELU is never below -0.17, which is a fourteenth of this.
_MIN_GELU_PEAK = 2.4
_MIN_COSINE = 0.993
_SAMPLES = (
    "",
    "a",
    "How do I reset my password?",
    "def parse(line):\n    return [int(word) for word in line.split(',') if word]",
    "Die Sitzung wurde auf den 3. März verlegt. 会议改到三月三日。",
    "The river rose through the night, and by morning the lower town had been cleared. " * 20,
)


def feed_forward(weights: Checkpoint, states: Node, norm: str, up: str, down: str) -> Node:
    """Build the layer. It first undoes `norm`'s gains, whose outliers would cost precision."""
    gains, shifts = np.abs(weights.array(f"{norm}.weight")), weights.array(f"{norm}.bias")
    gains = np.maximum(gains / np.median(gains), 0.5)
    states = op.multiply(op.subtract(states, shifts), 1 / gains)
    matrix, bias = _layer(weights, up)
    peak = op.maximum(op.reduce_max(op.abs(states), [-1], True), np.float32(1e-6))
    # From (batch, length, width) to (1, width, batch, length).
    scaled, peak = (
        op.transpose(op.unsqueeze(n, 0), [0, 3, 1, 2]) for n in (op.divide(states, peak), peak)
    )
    wide = gelu(_linear(matrix * gains, bias + matrix @ shifts, scaled, peak, lowest=-128 / 127))
    peak = op.maximum(op.reduce_max(wide, [1], True), np.float32(_MIN_GELU_PEAK))
    out = _linear(*_layer(weights, down), op.divide(wide, peak), peak, lowest=-17 / 238)
    return op.squeeze(op.transpose(out, [0, 2, 3, 1]), 0)


def _layer(weights: Checkpoint, name: str) -> tuple[Array, Array]:
    return weights.array(f"{name}.weight"), weights.array(f"{name}.bias")


def _linear(matrix: Array, bias: Array, scaled: Node, peak: Node, *, lowest: float) -> Node:
    """Build an INT8 linear layer for the input `scaled * peak`. `scaled` is in [`lowest`, 1]."""
    kernel = quantized(matrix[:, :, None, None], _MAX_WEIGHT)
    bounds = np.float32(lowest), np.float32(1)
    rounded = op.fake_quantize(scaled, *bounds, *bounds, 256)
    product = op.convolution(rounded, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    return op.add(op.multiply(product, peak), bias[None, :, None, None])


def agrees(quick: Path, exact: Path, tokenizer: Path, max_length: int) -> bool:
    """Whether both graphs give nearly the same vectors. Outlier activations can prevent that."""
    encoder, _ = compile_tokenizer(tokenizer.read_text("utf-8"))
    texts = [encoder.encode(text).ids[:max_length] for text in _SAMPLES]
    found = (_vectors(graph, texts) for graph in (quick, exact))
    return bool((np.multiply(*found).sum(axis=-1) > _MIN_COSINE).all())


def _vectors(graph: Path, texts: list[list[int]]) -> Array:
    """Return each text's unit vectors, with CLS pooling and with mean pooling."""
    settings = {"ENABLE_MMAP": False, "INFERENCE_PRECISION_HINT": "f32"}
    model, found = openvino.Core().compile_model(graph, "CPU", settings), []
    for ids in texts:
        rows = np.array([ids, [1] * len(ids), [0] * len(ids)], np.int64)[: len(model.inputs), None]
        states = model(list(rows))[0][0]
        found += [states[0], states.mean(axis=0)]
    return np.asarray(found / np.linalg.norm(found, axis=1, keepdims=True))
