"""Side files: the config, tokenizer and template that come with a model's weights."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any, overload

import msgspec

from infermux.core.errors import InvalidModel
from infermux.core.request import Sampling
from infermux.weights.formats.types import TokenizerSpec

_SIDE_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|chat_template|(\w+_)?(pre)?processor_config|model\.safetensors\.index|vocab|normalizer"
    r"|hf_quant_config|quant(ize)?_config"
    r"|modules|sentence_bert_config|config_sentence_transformers|tekken|\d_\w+/config)\.json"
    r"|chat_template\.jinja|merges\.txt|vocab\.txt|(tokenizer|tiktoken|spiece)\.model"
    r"|\d_Dense/model\.safetensors"
)

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def is_side_file(name: str) -> bool:
    return bool(_SIDE_FILES.fullmatch(name))


def copy_side_files(folder: Path, target: Path) -> None:
    """Copy the side files that the converted model in `target` lacks."""
    for file in (*folder.glob("*"), *folder.glob("[0-9]_*/*")):
        copy = target / (name := file.relative_to(folder).as_posix())
        if is_side_file(name) and not (name.endswith(".index.json") or copy.exists()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


@overload
def read_json(path: Path) -> dict[str, Any]: ...
@overload
def read_json(path: Path, kind: type[list[Any]]) -> list[Any]: ...
def read_json(path: Path, kind: type = dict) -> Any:
    """Read one of a model's JSON files. A missing file gives an empty dict or list."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"{path} is not valid JSON ({error}).", "Fetch it again.") from None
    if not isinstance(value, kind):
        shape = "object" if kind is dict else "array"
        raise InvalidModel(f"{path} is not a JSON {shape}.", "Fetch it again.")
    return value


def folder_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig", errors="replace")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = {item["name"]: item["template"] for item in template}.get("default")
        if template:
            return str(template)
    return None


def folder_sampling(folder: Path) -> Sampling:
    return recommended_sampling(read_json(folder / "generation_config.json"))


def recommended_sampling(given: dict[str, Any]) -> Sampling:
    """Keep the recommended settings that are valid, so that a bad one cannot stop a load."""
    usable = {}
    for name in _SAMPLING_FIELDS:
        if given.get(name) is not None:
            with contextlib.suppress(msgspec.ValidationError):
                msgspec.convert({name: given[name]}, Sampling)
                usable[name] = given[name]
    return msgspec.convert(usable, Sampling)


def folder_tokenizer(folder: Path) -> TokenizerSpec:
    def token_text(token: object) -> str | None:
        content = token.get("content") if isinstance(token, dict) else token
        return content if isinstance(content, str) else None

    config = read_json(folder / "tokenizer_config.json")
    generation = read_json(folder / "generation_config.json") or read_json(folder / "config.json")
    ends = generation.get("eos_token_id")
    return TokenizerSpec(
        bos=token_text(config.get("bos_token")),
        eos=token_text(config.get("eos_token")),
        ends=tuple(ends) if isinstance(ends, list) else (ends,),
        add_bos=bool(config.get("add_bos_token")) or None,
    )


def compile_tokenizer(text: str) -> tuple[Any, dict[int, Any]]:
    """Build a tokenizer that neither pads nor truncates. Returns it and its added tokens."""
    import tokenizers

    editable: Any = tokenizers.Tokenizer.from_str(text)
    if hasattr(editable, "compile"):
        editable.truncation = editable.padding = None
        compiled = editable.compile()
        return compiled, compiled.added_tokens
    # This is the API of tokenizers before 1.0, which Transformers requires.
    editable.no_truncation()
    editable.no_padding()
    return editable, editable.get_added_tokens_decoder()
