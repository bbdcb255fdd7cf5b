"""Reading sentence-transformers' settings: pooling, prompts and maximum sequence length."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from infermux.core.errors import InvalidModel, quote
from infermux.weights.formats.side_files import read_json

# The pooling modes in the order that they are concatenated, each with its flag in older files.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
# A tokenizer with no limit has a `model_max_length` far above this.
_MAX_PLAUSIBLE_TOKENS = 10**7


class Modules(Struct, frozen=True):
    """The steps that turn a model's output into one embedding."""

    # Any of "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean" and "lasttoken". Empty if
    # the files do not say.
    pooling: tuple[str, ...]
    # Whether the tokens of a prompt are pooled with the text's.
    pools_prompt: bool
    lower_case: bool
    # The steps after pooling: the folder of a dense layer, or None for normalisation.
    after: tuple[Path | None, ...]


def read_modules(folder: Path) -> Modules:
    """Read modules.json, and raise `InvalidModel` for an unsupported module. Blocks."""
    after: list[Path | None] = []
    for module in read_json(folder / "modules.json", list):
        kind = str(module.get("type")).rpartition(".")[2]
        if kind in ("Dense", "Normalize"):
            after.append(folder / Path(module["path"]).name if kind == "Dense" else None)
        elif kind not in ("Transformer", "Pooling") and module.get("path"):
            cause = f"{folder} has a sentence-transformers module of the kind {quote(kind)}."
            raise InvalidModel(cause, "Serve it with a server that runs it, as a `remote` model.")
    pools_prompt = read_json(folder / "1_Pooling/config.json").get("include_prompt", True)
    lower_case = read_json(folder / "sentence_bert_config.json").get("do_lower_case", False)
    return Modules(poolings(folder), bool(pools_prompt), bool(lower_case), tuple(after))


def poolings(folder: Path) -> tuple[str, ...]:
    given = read_json(folder / "1_Pooling/config.json")
    if named := given.get("pooling_mode"):
        return (named,) if isinstance(named, str) else tuple(named)
    return tuple(name for name, key in _POOLINGS.items() if given.get(f"pooling_mode_{key}"))


def prompts(folder: Path) -> dict[str, str]:
    """Return the model's prompts by name. The default prompt's name is the empty string."""
    given = read_json(folder / "config_sentence_transformers.json")
    found: dict[str, Any] = dict(given.get("prompts") or {})
    if default := given.get("default_prompt_name"):
        found[""] = found.get(default)
    return {name: text or "" for name, text in found.items()}


def trained_length(folder: Path) -> int | None:
    """Return the model's intended input length in tokens, which may be below its position limit."""
    length = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    length = length or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if isinstance(length, int) and 0 < length < _MAX_PLAUSIBLE_TOKENS else None
