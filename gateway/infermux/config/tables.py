"""TOML tables to typed values, with errors that name the key and the remedy."""

import json
import re
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from infermux.core.errors import ConfigError, did_you_mean
from infermux.core.units import Duration, Size, Tokens

T = TypeVar("T")

_PLAIN_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "a string",
    "`bool`": "true or false",
    "`object`": "a table",
    "`array`": "a list",
}


def key_error(key: str, cause: str, remedy: str) -> ConfigError:
    return ConfigError(f"{key}: {cause}", remedy)


def child_key(parent: str, name: str) -> str:
    """A key as it would be written in the file."""
    written = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)
    return f"{parent}.{written}" if parent else written


def convert(value: Any, kind: type[T], key: str = "") -> T:
    """`value` as a `kind`. Unknown keys are errors."""
    return msgspec.convert(
        _checked(value, inspect.type_info(kind), key), kind, strict=False, dec_hook=_unit
    )


def _unit(kind: type, value: Any) -> Any:
    if kind in (Size, Duration, Tokens):
        return kind.parse(value)
    raise NotImplementedError


def _checked(value: Any, kind: inspect.Type, key: str) -> Any:
    """Walks down to each value, because msgspec's own errors leave out the names of tables."""
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {k: _checked(v, kind.value_type, child_key(key, k)) for k, v in value.items()}
    if isinstance(kind, inspect.VarTupleType | inspect.ListType):
        # One item is often written without its brackets.
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked(item, kind.item_type, f"{key}[{i}]") for i, item in enumerate(items)]
    if not isinstance(kind, inspect.StructType | inspect.DictType):
        return value
    if not isinstance(value, dict):
        raise key_error(key, "this must be a table.", f"Write its keys under [{key}].")
    assert isinstance(kind, inspect.StructType)
    fields = {field.encode_name: field for field in kind.fields}
    types = {field.encode_name: field.type for field in msgspec.structs.fields(kind.cls)}
    table = {}
    for name, item in value.items():
        here = child_key(key, name)
        if name not in fields:
            raise key_error(here, "unknown key.", _remedy(key, name, item, list(fields)))
        table[name] = _checked(item, fields[name].type, here)
        try:
            msgspec.convert(table[name], types[name], strict=False, dec_hook=_unit)
        except msgspec.ValidationError as error:
            raise key_error(here, _plainly(str(error)), _choices(fields[name].type)) from None
    for name, field in fields.items():
        if field.required and name not in value:
            raise key_error(child_key(key, name), "this key is required.", "Add it.")
    return table


def _remedy(parent: str, name: str, item: Any, known: list[str]) -> str:
    if isinstance(item, dict) and name[:1].isdigit() and re.fullmatch(r"models\.[\w-]+", parent):
        whole = f"{parent.removeprefix('models.')}.{name}"
        return f"A name with a dot needs quotes: [{child_key('models', whole)}]."
    return did_you_mean(name, known) or "This table takes no keys."


def _plainly(message: str) -> str:
    message = message.replace(" | null", "").replace("Invalid enum value", "unknown value")
    for jargon, words in _PLAIN_WORDS.items():
        message = message.replace(jargon, words)
    return f"{message[:1].lower()}{message[1:]}."


def _choices(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return did_you_mean("", map(str, kind.values))
    if isinstance(kind, inspect.UnionType):
        return _choices(kind.types[0])
    if isinstance(kind, inspect.VarTupleType):
        return _choices(kind.item_type)
    return "Correct the value."
