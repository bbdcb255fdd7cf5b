"""What sentence-transformers keeps beside a model: its pooling, its prompts and its length."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from infermux.core.errors import InvalidModel, quote
from infermux.weights.formats.side_files import read_json

# Each way of pooling, in the order in which several are joined, with its switch in older files.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
# What a tokenizer has for no limit is far above this.
_LONGEST = 10**7


class Modules(Struct, frozen=True):
    """What makes one vector of a model's output."""

    # Among "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean" and "lasttoken". It is
    # empty if the files do not say.
    pooling: tuple[str, ...]
    # Whether the tokens of a prompt are pooled with the text's.
    pools_prompt: bool
    lower_case: bool
    # The folders of the dense layers that follow, with None for normalising.
    after: tuple[Path | None, ...]


def read_modules(folder: Path) -> Modules:
    """Raises `InvalidModel` for a module of another kind. Blocks."""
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
    """By name, with the default under no name."""
    given = read_json(folder / "config_sentence_transformers.json")
    found: dict[str, Any] = dict(given.get("prompts") or {})
    if default := given.get("default_prompt_name"):
        found[""] = found.get(default)
    return {name: text or "" for name, text in found.items()}


def trained_length(folder: Path) -> int | None:
    """The tokens that it is meant to be given, which may be fewer than it has positions for."""
    length = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    length = length or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if isinstance(length, int) and 0 < length < _LONGEST else None
