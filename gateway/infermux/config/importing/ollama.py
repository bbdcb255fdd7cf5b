"""Converts an Ollama model's system prompt, parameters and files to config tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from infermux.config.tables import Table, non_empty, without
from infermux.core.request import Defaults
from infermux.weights.sources.ollama import OllamaModel

# Ollama's parameters, each with its key in `defaults`.
PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
# Values that mean "not set".
_UNSET_VALUES = {"seed": ("-1",), "num_predict": ("-1", "-2", "0")}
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
    """Convert to a table's `system` and `defaults`. Also returns what could not be converted."""
    defaults, left = Table(), []
    for name, value in parameters.items():
        if value is None or str(value) in _UNSET_VALUES.get(name, ()):
            continue
        is_one_stop = name == "stop" and isinstance(value, str)
        try:
            given = {PARAMETERS[name]: [value] if is_one_stop else value}
            defaults |= msgspec.to_builtins(msgspec.convert(given, Defaults, strict=False))
        except (KeyError, msgspec.ValidationError):
            left.append(not_carried(name, value))
    return non_empty({"system": system, "defaults": defaults}), left


def table_of(model: OllamaModel) -> tuple[Table, list[str]]:
    """Convert a model to a table with its own `source`. Also returns what could not be."""
    parameters, table = dict(model.parameters), {"source": model.source}
    own = non_empty({"projector": model.projector, "adapter": next(iter(model.adapters), None)})
    if str(context := parameters.get("num_ctx")).isdecimal() and int(str(context)):
        own["context"] = int(parameters.pop("num_ctx"))
    keys, left = carried(model.system, parameters)
    left += [f"the adapter {path} (a name has only one)" for path in model.adapters[1:]]
    return table | own | keys, left + [not_carried(name) for name in model.others]


def sharing_weights(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Turn each model that can share another's loaded weights into a preset of that model."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, table in tables.items():
        groups.setdefault((table["source"], table.get("projector")), []).append(name)
    shared = dict(tables)
    for names in groups.values():
        base, *others = sorted(names, key=lambda name: _specificity(tables[name]))
        if presets := [name for name in others if _can_be_preset(tables[name], tables[base])]:
            shared[base] = _with_context(tables[base], (tables[n] for n in (base, *presets)))
        for name in presets:
            own = {k: v for k, v in tables[name].items() if k in ("system", "defaults", "adapter")}
            blank = {"system": ""} if "system" in tables[base] else {}
            shared[name] = {"from": base} | blank | own
    return shared


def _specificity(table: Table) -> tuple[bool, int, bool]:
    """A sort key that puts first the model with the fewest settings, which is the best base."""
    return "adapter" in table, len(table.get("defaults", ())), "system" in table


def _can_be_preset(table: Table, base: Table) -> bool:
    """Whether `table` can be a preset of `base` without inheriting a setting that it lacks."""
    own = "adapter" in table or "adapter" not in base
    # A very long window may fit only a split, which the others should not have to run on.
    alike = table.get("context") == base.get("context")
    own = own and (alike or max(t.get("context", 0) for t in (table, base)) <= _AUTOMATIC_CONTEXT)
    return own and table.get("defaults", {}).keys() >= base.get("defaults", {}).keys()


def _with_context(base: Table, users: Iterable[Table]) -> Table:
    """`base` with the largest `context` among `users`, or with none if any of them has none."""
    contexts = [table.get("context") for table in users]
    largest = max(context or 0 for context in contexts)
    rest = without(base, ["context"])
    return rest | {"context": largest} if all(contexts) else rest
