"""Pooling a text's hidden states into its embedding, as its sentence-transformers modules say."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from infermux.sdk import InvalidModel, Modules, quote, read_json

Array = NDArray[np.float32]
_POOLS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"Identity": np.asarray, "Tanh": np.tanh}


class Pooling:
    def __init__(self, modules: Modules, default: str) -> None:
        """`default` is the pooling mode for a model whose files name none."""
        self._modes = modules.pooling or ("lasttoken" if default == "last" else default,)
        if unknown := set(self._modes) - set(_POOLS):
            raise InvalidModel(f"It pools by {quote(min(unknown))}, which is not supported.")
        self._pools_prompt = modules.pools_prompt
        self._after = [_dense(folder) if folder else _normalized for folder in modules.after]

    def __call__(self, states: Array, prefix: int) -> list[float]:
        own = states if self._pools_prompt else states[min(prefix, len(states) - 1) :]
        pooled = [_POOLS[mode](states if mode == "cls" else own) for mode in self._modes]
        vector = np.concatenate(pooled)
        for layer in self._after:
            vector = layer(vector)
        return list(vector.tolist())


def _normalized(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _dense(folder: Path) -> Callable[[Array], Array]:
    # Importing this adds bfloat16 to numpy. It takes most of a second, so other loads skip it.
    import ml_dtypes  # noqa: F401

    kind = str(read_json(folder / "config.json").get("activation_function", "Tanh"))
    file, activation = folder / "model.safetensors", _ACTIVATIONS.get(kind.rpartition(".")[2])
    if not (file.is_file() and activation):
        cause = f"{folder} has no model.safetensors, or an activation other than tanh."
        raise InvalidModel(cause, "Save the model again with sentence-transformers.")
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in load_file(file).items()}
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias", np.float32(0))
    return lambda vector: activation(weight @ vector + bias)
