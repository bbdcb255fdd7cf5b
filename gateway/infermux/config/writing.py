"""Formats tables as TOML, laid out as a person would write it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tomlkit

_MAX_LINE_LENGTH = 100


def table_text(heading: str, table: Mapping[str, Any]) -> str:
    lines = (line for name, value in table.items() for line in pair_lines(name, value))
    return "\n".join([f"[{heading}]", *lines, ""])


def pair_lines(name: str, value: Any) -> Iterator[str]:
    """Yield `name = value` or, for `options`, one `options.key = value` for each option."""
    nested = value.items() if name == "options" and isinstance(value, dict) else ()
    for key, inner in [(dotted(("options", k)), v) for k, v in nested] or [(dotted([name]), value)]:
        item = toml_value(inner)
        if isinstance(inner, list) and len(f"{key} = {item.as_string()}") > _MAX_LINE_LENGTH:
            item.multiline(True)
        yield f"{key} = {item.as_string()}"


def model_text(name: str, table: Mapping[str, Any]) -> str:
    heading, variants = dotted(("models", name)), table.get("variants")
    if not (variants and isinstance(variants, list)):
        return table_text(heading, table)
    own = table_text(heading, {key: value for key, value in table.items() if key != "variants"})
    return "\n".join([own, *(table_text(f"[{heading}.variants]", one) for one in variants)])


def toml_value(value: Any) -> Any:
    """Convert a value to a tomlkit item that is written on one line."""
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update({name: toml_value(item) for name, item in value.items()})
        return inline
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(toml_value, value))
        return array
    return tomlkit.item(value)


def dotted(keys: Iterable[str]) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in keys)
