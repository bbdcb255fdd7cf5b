"""Tables as the TOML that a person would have written."""

from collections.abc import Mapping
from typing import Any

import tomlkit

_WIDTH = 100


def table_text(heading: str, table: Mapping[str, Any]) -> str:
    lines = [f"[{heading}]"]
    for name, value in table.items():
        nested = value.items() if name == "options" and isinstance(value, dict) else ()
        pairs = [(f"options.{_key(k)}", v) for k, v in nested] or [(_key(name), value)]
        for key, inner in pairs:
            item = toml_value(inner)
            if isinstance(inner, list) and len(f"{key} = {item.as_string()}") > _WIDTH:
                item.multiline(True)
            lines.append(f"{key} = {item.as_string()}")
    return "\n".join([*lines, ""])


def model_text(name: str, table: Mapping[str, Any]) -> str:
    return table_text(f"models.{_key(name)}", table)


def toml_value(value: Any) -> Any:
    """On one line, whatever it holds."""
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update({name: toml_value(item) for name, item in value.items()})
        return inline
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(toml_value, value))
        return array
    return tomlkit.item(value)


def _key(name: str) -> str:
    return tomlkit.key(name).as_string()
