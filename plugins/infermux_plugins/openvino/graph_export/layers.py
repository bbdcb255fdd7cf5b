"""The layers that transformers share, as OpenVINO operations over a checkpoint's tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it adds bfloat16 to numpy.
import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import opset13 as op
from safetensors import safe_open

Node = Any


def parameter(name: str, shape: list[int], kind: type) -> Node:
    node = op.parameter(shape, kind, name=name)
    node.output(0).set_names({name})
    return node


def save(
    file: Path, output: Node, name: str, inputs: list[Node], sinks: Sequence[Node] = ()
) -> None:
    output.output(0).set_names({name})
    model = openvino.Model([op.result(output)], list(sinks), inputs)
    openvino.save_model(model, file, compress_to_fp16=False)


def size_of(node: Node, axis: int | list[int]) -> Node:
    return op.gather(op.shape_of(node), axis, 0)


def count_from(start: Node, count: Node) -> Node:
    return op.range(start, op.add(start, count), np.int64(1), "i64")


def split_heads(node: Node, heads: int) -> Node:
    """From (batch, length, width) to (batch, heads, length, width / heads)."""
    size = node.get_output_partial_shape(0)[2].get_length() // heads
    return op.transpose(op.reshape(node, [0, 0, heads, size], True), [0, 2, 1, 3])


def attention(query: Node, key: Node, value: Node, mask: Node | None, name: str) -> Node:
    """Apply attention to split heads, and merge the heads of the result."""
    shape = query.get_output_partial_shape(0)
    mixed = op.scaled_dot_product_attention(query, key, value, mask, name=name)
    width = shape[1].get_length() * shape[3].get_length()
    return op.reshape(op.transpose(mixed, [0, 2, 1, 3]), [0, 0, width], True)


def gelu(node: Node) -> Node:
    return op.gelu(node, "ERF")


def quantized(values: NDArray[np.float32], max_step: int) -> Node:
    """Store weights as INT8 within `max_step` of zero, with a scale for each output channel."""
    scales = np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-12) / np.float32(max_step)
    steps = op.constant(np.rint(values / scales).astype(np.int8))
    return op.multiply(op.convert(steps, np.float32), op.constant(scales))


class Checkpoint:
    """A model's tensors, named without `prefixes`. With `eight_bits`, matrices are quantised."""

    def __init__(self, shards: Sequence[Path], *prefixes: str, eight_bits: bool = False) -> None:
        self._eight_bits = eight_bits
        self._locations: dict[str, tuple[Path, str]] = {}
        for shard in shards:
            with safe_open(shard, "numpy") as file:
                for key in file.offset_keys():
                    name = key.removeprefix(next(filter(key.startswith, prefixes), ""))
                    name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
                    self._locations[name] = shard, key

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def array(self, name: str) -> NDArray[np.float32]:
        shard, key = self._locations[name]
        with safe_open(shard, "numpy") as file:
            return np.asarray(file.get_tensor(key), np.float32)

    def matrix(self, name: str) -> Node:
        values = self.array(f"{name}.weight")
        return quantized(values, 127) if self._eight_bits else op.constant(values)

    def linear(self, node: Node, name: str) -> Node:
        node = op.matmul(node, self.matrix(name), False, True)
        return op.add(node, self.array(f"{name}.bias")) if f"{name}.bias" in self else node

    def norm(self, node: Node, name: str, epsilon: float) -> Node:
        normed = op.mvn(node, [-1], True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normed, self.array(f"{name}.weight")), self.array(f"{name}.bias"))

    def look_up(self, indices: Node, name: str) -> Node:
        return op.gather(op.constant(self.array(f"{name}.weight")), indices, 0)
