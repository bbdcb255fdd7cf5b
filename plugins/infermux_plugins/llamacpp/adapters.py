"""Checking a LoRA against its model, so that a wrong one cannot stop the model from loading."""

from pathlib import Path

from infermux.sdk import InvalidModel, Variant, Weights, quote, read_header

_CONVERT = "Convert a PEFT adapter with llama.cpp's convert_lora_to_gguf.py."


def adapter_verdicts(variant: Variant) -> dict[str, str | None]:
    """Return why each adapter cannot be used, or None, for `Capabilities.adapters`. Blocks."""
    assert variant.weights
    return {path: _refusal(Path(path), variant.weights) for path in variant.adapters}


def _refusal(path: Path, weights: Weights) -> str | None:
    try:
        adapter = read_header(path)
    except OSError as error:
        return f"The adapter {path} cannot be read ({error.strerror}). Name a GGUF. {_CONVERT}"
    except InvalidModel as error:
        return f"{error.cause} {_CONVERT}"
    if (adapter.get("general.type"), adapter.get("adapter.type")) != ("adapter", "lora"):
        return f"{path} is not a LoRA adapter. {_CONVERT}"
    other, remedy = f"The adapter {path} is for another model:", "Name one that was made for this."
    if adapter.architecture != read_header(weights.path).architecture:
        return f"{other} its architecture is {quote(adapter.architecture)}. {remedy}"
    base = {t.name: t.shape for file in weights.files for t in read_header(file).tensors}
    own = {t.name: (*t.shape, 1, 1) for t in adapter.tensors if not t.name.endswith("_norm.weight")}
    for name in {name.removesuffix(".lora_a").removesuffix(".lora_b") for name in own}:
        a, b = own.get(f"{name}.lora_a"), own.get(f"{name}.lora_b")
        # An embedding's two halves are stored the other way round.
        made = a and b and ((b[1], a[1]) if name == "token_embd.weight" else (a[0], b[1]))
        if not made or made != base.get(name, ())[:2]:
            return f"{other} {quote(name)} does not match. {remedy}"
    return None
