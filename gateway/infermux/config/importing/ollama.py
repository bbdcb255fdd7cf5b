"""An Ollama model's system prompt and parameters, and the models of its store."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from infermux.core.request import Defaults
from infermux.weights.sources.ollama import OllamaModel

Table = dict[str, Any]
# Each with its key in `defaults`.
PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
# Values that ask for nothing.
_NEUTRAL = {"seed": ("-1",), "num_predict": ("-1", "-2", "0")}
_ADVICE = {
    "num_ctx": "the window is its model's `context`",
    "num_gpu": "layers are placed by the memory budget, or by `options.gpu_layers`",
    "num_thread": "set its model's `threads`",
    "template": "the model's own Jinja template is used, or its `chat_template`",
    "messages": "put the examples in `system`",
}
# With no `context`, a window is the largest that fits up to this.
_AUTOMATIC_CONTEXT = 65_536


def not_carried(name: str, value: object = None) -> str:
    what = name if value is None else f"{name} {value}"
    return f"{what} ({_ADVICE[name]})" if name in _ADVICE else what


def carried(system: str | None, parameters: Mapping[str, Any]) -> tuple[Table, list[str]]:
    """The keys that a model or a preset can have, and what is left over."""
    defaults, left = Table(), []
    for name, value in parameters.items():
        if value is None or str(value) in _NEUTRAL.get(name, ()):
            continue
        try:
            given = {
                PARAMETERS[name]: [value] if name == "stop" and isinstance(value, str) else value
            }
            defaults |= msgspec.to_builtins(msgspec.convert(given, Defaults, strict=False))
        except (KeyError, msgspec.ValidationError):
            left.append(not_carried(name, value))
    keys = {"system": system, "defaults": defaults}
    return {key: value for key, value in keys.items() if value}, left


def table_of(model: OllamaModel) -> tuple[Table, list[str]]:
    """A model that stands alone."""
    parameters, table = dict(model.parameters), {"source": model.source}
    files = {"projector": model.projector, "adapter": next(iter(model.adapters), None)}
    own: Table = {key: value for key, value in files.items() if value}
    if str(context := parameters.get("num_ctx")).isdecimal() and int(str(context)):
        own["context"] = int(parameters.pop("num_ctx"))
    keys, left = carried(model.system, parameters)
    left += [f"the adapter {path} (a name has only one)" for path in model.adapters[1:]]
    return table | own | keys, left + [not_carried(name) for name in model.others]


def sharing_weights(tables: Mapping[str, Table]) -> dict[str, Table]:
    """The same models, with those that can share another's loaded weights as its presets."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, table in tables.items():
        groups.setdefault((table["source"], table.get("projector")), []).append(name)
    shared = dict(tables)
    for names in groups.values():
        base, *others = sorted(names, key=lambda name: _particulars(tables[name]))
        if heirs := [name for name in others if _covers(tables[name], tables[base])]:
            shared[base] = _with_context(tables[base], (tables[n] for n in (base, *heirs)))
        for name in heirs:
            own = {k: v for k, v in tables[name].items() if k in ("system", "defaults", "adapter")}
            blank = {"system": ""} if "system" in tables[base] else {}
            shared[name] = {"from": base} | blank | own
    return shared


def _particulars(table: Table) -> tuple[bool, int, bool]:
    return "adapter" in table, len(table.get("defaults", ())), "system" in table


def _covers(table: Table, base: Table) -> bool:
    """A preset inherits whatever it does not set."""
    own = "adapter" in table or "adapter" not in base
    # A very long window may fit only a split, which the others should not have to run on.
    alike = table.get("context") == base.get("context")
    own = own and (alike or max(t.get("context", 0) for t in (table, base)) <= _AUTOMATIC_CONTEXT)
    return own and table.get("defaults", {}).keys() >= base.get("defaults", {}).keys()


def _with_context(base: Table, users: Iterable[Table]) -> Table:
    """A window that is large enough for each."""
    contexts = [table.get("context") for table in users]
    largest = max(context or 0 for context in contexts)
    rest = {key: value for key, value in base.items() if key != "context"}
    return rest | {"context": largest} if all(contexts) else rest
