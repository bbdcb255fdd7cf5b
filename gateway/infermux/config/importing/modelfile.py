"""Converts Ollama's Modelfile."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from infermux.config.importing import Imported
from infermux.config.importing.abilities import projected_modalities
from infermux.config.importing.ollama import carried, not_carried, table_of
from infermux.config.load import literal
from infermux.config.presets import spellings
from infermux.core.errors import ConfigError
from infermux.weights.sources.ollama import OllamaModel, ollama_models

_INSTRUCTION = re.compile(
    r"""(?P<word>(?:PARAMETER|MESSAGE)[^\S\n]+\S+|[A-Z]+)[^\S\n]+"""
    r"""(?:"{3}(?P<block>.*?)"{3}|"(?!"")(?P<quoted>.*?)"|(?!")(?P<bare>[^\n]*?))[^\S\n]*$""",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
_SPACE_AND_COMMENTS = re.compile(r"(?:\s|#[^\n]*)*+")
_HUB_PREFIXES = ("hf.co/", "huggingface.co/")


def is_modelfile(text: str) -> bool:
    return bool(re.search(r"^[^\S\n]*FROM[^\S\n]+\S", text, re.IGNORECASE | re.MULTILINE))


def from_modelfile(
    text: str, name: str, folder: Path, is_served: Callable[[str], bool]
) -> Imported:
    """Convert a Modelfile in `folder`. `is_served` says whether the config already has a name."""
    instructions: dict[str, list[str]] = {}
    parameters: dict[str, Any] = {}
    for word, value in _instructions(text):
        kind, _, key = word.partition(" ")
        if kind != "parameter":
            instructions.setdefault("messages" if kind == "message" else kind, []).append(value)
        elif key == "stop":
            parameters.setdefault(key, []).append(value)
        else:
            parameters[key] = _as_json_number(value)
    if "from" not in instructions:
        raise ConfigError("it has no FROM.", "Add one that names a model or a GGUF.")
    base, *more = instructions.pop("from")
    system = instructions.pop("system", [None])[-1]
    adapters = tuple(_resolve_path(path, folder) for path in instructions.pop("adapter", ()))
    # Ollama tells a projector from an adapter by its header, whichever word names it.
    more += [path for path in adapters if projected_modalities(path)]
    adapters = tuple(path for path in adapters if path not in more)
    if (model := _find_base(base, folder, is_served)) is None:
        table, left = carried(system, parameters)
        table = {"from": base.removesuffix(":latest")} | table
        table |= {"adapter": adapters[0]} if adapters else {}
        left += [*map(not_carried, instructions), *(f"the adapter {path}" for path in adapters[1:])]
        if not is_served(base):
            left.append(f"the weights of {base} (add a model of that name with `infermux add`)")
    else:
        model = model._replace(
            projector=_resolve_path(more.pop(0), folder) if more else model.projector,
            adapters=adapters or model.adapters,
            system=model.system if system is None else system,
            parameters=model.parameters | parameters,
            others=tuple(dict.fromkeys((*model.others, *instructions))),
        )
        table, left = table_of(model)
    return Imported({name: literal(table)}, left=left + [f"FROM {path}" for path in more])


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's keyword in lower case, such as `parameter stop`, and its value."""
    at = 0
    while (gap := _SPACE_AND_COMMENTS.match(text, at)) and (at := gap.end()) < len(text):
        if not (found := _INSTRUCTION.match(text, at)):
            line = text.count("\n", 0, at) + 1
            raise ConfigError(
                f"line {line} is not an instruction with a value.",
                'Put text of several lines between """ and """, and close each quote.',
            )
        value = found["block"] or found["quoted"] or found["bare"] or ""
        yield " ".join(found["word"].lower().split()), value
        at = found.end()


def _as_json_number(value: str) -> str:
    """Rewrite numbers that Go reads and JSON does not: ".5", "1." and "+2". Leave other text."""
    if not re.fullmatch(r"[-+]?(\d{1,20}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", value, re.ASCII):
        return value
    return str(int(value) if value.lstrip("+-").isdecimal() else float(value))


def _resolve_path(written: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(written))  # noqa: PTH111


def _find_base(base: str, folder: Path, is_served: Callable[[str], bool]) -> OllamaModel | None:
    """Find the weights that FROM names. Returns None if the result is to be a preset of `base`."""
    path = _resolve_path(base, folder)
    looks_local = base.startswith(("/", ".", "~")) or base.lower().endswith(".gguf")
    if looks_local or os.path.exists(path):  # noqa: PTH110
        return OllamaModel(base, path)
    if is_served(base):
        return None
    for model in ollama_models():
        if model.name.casefold() in spellings(base) and not model.problem:
            return model
    return (
        OllamaModel(base, base.removesuffix(":latest")) if base.startswith(_HUB_PREFIXES) else None
    )
