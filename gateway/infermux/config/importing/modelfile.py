"""Ollama's Modelfile."""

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
_BETWEEN = re.compile(r"(?:\s|#[^\n]*)*+")
_HUB = ("hf.co/", "huggingface.co/")


def is_modelfile(text: str) -> bool:
    return bool(re.search(r"^[^\S\n]*FROM[^\S\n]+\S", text, re.IGNORECASE | re.MULTILINE))


def from_modelfile(
    text: str, name: str, folder: Path, is_served: Callable[[str], bool]
) -> Imported:
    """Its paths start at `folder`. `is_served` says whether the config already has a name."""
    said: dict[str, list[str]] = {}
    parameters: dict[str, Any] = {}
    for word, value in _instructions(text):
        kind, _, key = word.partition(" ")
        if kind != "parameter":
            said.setdefault("messages" if kind == "message" else kind, []).append(value)
        elif key == "stop":
            parameters.setdefault(key, []).append(value)
        else:
            parameters[key] = _as_json_number(value)
    if "from" not in said:
        raise ConfigError("it has no FROM.", "Add one that names a model or a GGUF.")
    base, *more = said.pop("from")
    system = said.pop("system", [None])[-1]
    adapters = tuple(_path(path, folder) for path in said.pop("adapter", ()))
    # Ollama tells a projector from an adapter by its header, whichever word names it.
    more += [path for path in adapters if projected_modalities(path)]
    adapters = tuple(path for path in adapters if path not in more)
    if (model := _base(base, folder, is_served)) is None:
        table, left = carried(system, parameters)
        table = {"from": base.removesuffix(":latest")} | table
        table |= {"adapter": adapters[0]} if adapters else {}
        left += [*map(not_carried, said), *(f"the adapter {path}" for path in adapters[1:])]
        if not is_served(base):
            left.append(f"the weights of {base} (add a model of that name with `infermux add`)")
    else:
        model = model._replace(
            projector=_path(more.pop(0), folder) if more else model.projector,
            adapters=adapters or model.adapters,
            system=model.system if system is None else system,
            parameters=model.parameters | parameters,
            others=tuple(dict.fromkeys((*model.others, *said))),
        )
        table, left = table_of(model)
    return Imported({name: literal(table)}, left=left + [f"FROM {path}" for path in more])


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each one's words in lower case, and its value."""
    at = 0
    while (gap := _BETWEEN.match(text, at)) and (at := gap.end()) < len(text):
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
    """Go also reads ".5", "1." and "+2". Any other value is left as it is."""
    if not re.fullmatch(r"[-+]?(\d{1,20}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", value, re.ASCII):
        return value
    return str(int(value) if value.lstrip("+-").isdecimal() else float(value))


def _path(written: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(written))  # noqa: PTH111


def _base(base: str, folder: Path, is_served: Callable[[str], bool]) -> OllamaModel | None:
    """The weights that FROM names, or None if it is to be a preset of that name."""
    path = _path(base, folder)
    looks_local = base.startswith(("/", ".", "~")) or base.lower().endswith(".gguf")
    if looks_local or os.path.exists(path):  # noqa: PTH110
        return OllamaModel(base, path)
    if is_served(base):
        return None
    for model in ollama_models():
        if model.name.casefold() in spellings(base) and not model.problem:
            return model
    return OllamaModel(base, base.removesuffix(":latest")) if base.startswith(_HUB) else None
