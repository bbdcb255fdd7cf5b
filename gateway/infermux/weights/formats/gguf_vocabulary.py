"""Converting a vocabulary between tokenizer.json and GGUF's `tokenizer.ggml.*` fields."""

import re
from pathlib import Path
from typing import Any

from infermux.core.errors import InvalidModel
from infermux.weights.formats.gguf_header import GgufHeader
from infermux.weights.formats.side_files import read_json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LETTERS = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"

# The pre-tokenizer's regexes, by the name that a GGUF stores in their place.
SPLIT_PATTERNS: dict[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "llama-bpe": (rf"{_CONTRACTIONS}|{_LETTERS}|\p{{N}}{{1,3}}|{_REST}",),
    "qwen2": (rf"{_CONTRACTIONS}|{_LETTERS}|{_DIGIT}|{_REST}",),
    "tekken": (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}
SPLIT_PATTERNS["deepseek-r1-qwen"] = SPLIT_PATTERNS["qwen2"]
# These pre-tokenizers use a word that is in the vocabulary as it is, without applying merges.
_IGNORE_MERGES = ("llama-bpe", "tekken")


def gguf_vocabulary(folder: Path, size: int) -> dict[str, Any]:
    """Build the `tokenizer.ggml.*` fields for a model folder, padded to `size` tokens."""
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer.get("model", {})
    if model.get("type") != "BPE":
        raise _unsupported(folder, "has no tokenizer.json with a BPE vocabulary")
    entries = {index: (token, NORMAL) for token, index in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        # Some models do not mark their turn markers as special.
        special = added["special"] or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", added["content"])
        entries[added["id"]] = (added["content"], CONTROL if special else USER_DEFINED)
    if max(entries) >= size:
        raise _unsupported(folder, f"has more tokens than the {size} that its config.json gives")
    tokens, types = zip(*(entries.get(i, (f"[PAD{i}]", UNUSED)) for i in range(size)), strict=True)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    if model.get("byte_fallback"):
        return _sentencepiece(tokenizer, list(tokens), list(types), merges)
    patterns = _split_patterns(tokenizer.get("pre_tokenizer") or {})
    name = next((name for name, known in SPLIT_PATTERNS.items() if known == patterns), None)
    if name is None:
        raise _unsupported(folder, "cuts text into words in a way that infermux cannot convert")
    return {
        "model": "gpt2",
        "pre": name,
        "tokens": list(tokens),
        "token_type": list(types),
        "merges": [" ".join(pair) for pair in merges],
    }


def _sentencepiece(
    tokenizer: dict[str, Any], tokens: list[str], types: list[int], merges: list[list[str]]
) -> dict[str, Any]:
    # llama.cpp merges the pair whose result scores highest, so an earlier merge must score higher.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            types[index] = BYTE
    splitter = tokenizer.get("pre_tokenizer") or {}
    normalizers = (tokenizer.get("normalizer") or {}).get("normalizers", ())
    return {
        "model": "llama",
        "pre": "default",
        "tokens": tokens,
        "token_type": types,
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": splitter.get("prepend_scheme", "never") != "never"
        or any(step["type"] == "Prepend" for step in normalizers),
    }


def _split_patterns(step: dict[str, Any]) -> tuple[str, ...]:
    match step.get("type"):
        case "Sequence":
            return tuple(
                pattern for inner in step["pretokenizers"] for pattern in _split_patterns(inner)
            )
        case "ByteLevel" if not step.get("add_prefix_space"):
            return (_GPT2,) if step.get("use_regex", True) else ()
        case "Digits" if step.get("individual_digits"):
            return (_DIGIT,)
        case "Split" if step.get("behavior") == "Isolated":
            return (step["pattern"].get("Regex", ""),)
    return ("unknown",)


def _unsupported(folder: Path, problem: str) -> InvalidModel:
    return InvalidModel(
        f"{folder} {problem}.", "Use a GGUF of this model, or llama.cpp's convert_hf_to_gguf.py."
    )


def has_tokenizer_json(header: GgufHeader) -> bool:
    """Whether `tokenizer_json` can rebuild this file's tokenizer."""
    return (
        header.get("tokenizer.ggml.model") == "gpt2"
        and str(header.get("tokenizer.ggml.pre")) in SPLIT_PATTERNS
    )


def tokenizer_json(header: GgufHeader) -> dict[str, Any]:
    """Build a tokenizer.json from a GGUF's byte-level BPE vocabulary."""
    tokens, types, merges, name = (
        header.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "merges", "pre")
    )
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in SPLIT_PATTERNS[name]
    ]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": tokens[index], "special": kind == CONTROL, **plain}
            for index, kind in enumerate(types)
            if kind in (CONTROL, USER_DEFINED)
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, byte_level | {"use_regex": False}],
        },
        "decoder": byte_level | {"use_regex": False},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
            "ignore_merges": name in _IGNORE_MERGES,
        },
    }
