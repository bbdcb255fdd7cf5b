"""Converts TOML tables to typed values, with errors that name the key and the remedy."""

import json
import re
from collections.abc import Container
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from infermux.core.errors import ConfigError, did_you_mean
from infermux.core.units import Duration, Size, Tokens

T = TypeVar("T")
Table = dict[str, Any]

_PLAIN_WORDS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "a string",
    "`bool`": "true or false",
    "`object`": "a table",
    "`array`": "a list",
}


def without(table: Table, keys: Container[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def non_empty(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}


def key_error(key: str, cause: str, remedy: str) -> ConfigError:
    return ConfigError(f"{key}: {cause}", remedy)


def child_key(parent: str, name: str) -> str:
    """The dotted key of `name` under `parent`, quoted as the file would need it."""
    written = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)
    return f"{parent}.{written}" if parent else written


def convert(value: Any, kind: type[T], key: str = "") -> T:
    """Convert `value` to `kind`. Unknown keys are errors, and messages start with `key`."""
    checked = _validate(value, inspect.type_info(kind), key)
    return msgspec.convert(checked, kind, strict=False, dec_hook=_parse_unit)


def _parse_unit(kind: type, value: Any) -> Any:
    if kind in (Size, Duration, Tokens):
        return kind.parse(value)
    raise NotImplementedError


def _validate(value: Any, kind: inspect.Type, key: str) -> Any:
    """Check each nested value, because msgspec's own errors leave out the names of tables."""
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {k: _validate(v, kind.value_type, child_key(key, k)) for k, v in value.items()}
    if isinstance(kind, inspect.VarTupleType | inspect.ListType):
        # One item is often written without its brackets.
        items = value if isinstance(value, list | tuple) else [value]
        return [_validate(item, kind.item_type, f"{key}[{i}]") for i, item in enumerate(items)]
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
            raise key_error(
                here, "unknown key.", _unknown_key_remedy(key, name, item, list(fields))
            )
        table[name] = _validate(item, fields[name].type, here)
        try:
            msgspec.convert(table[name], types[name], strict=False, dec_hook=_parse_unit)
        except msgspec.ValidationError as error:
            raise key_error(
                here, _in_plain_words(str(error)), _value_remedy(fields[name].type)
            ) from None
    for name, field in fields.items():
        if field.required and name not in value:
            raise key_error(child_key(key, name), "this key is required.", "Add it.")
    return table


def _unknown_key_remedy(parent: str, name: str, item: Any, known: list[str]) -> str:
    if isinstance(item, dict) and name[:1].isdigit() and re.fullmatch(r"models\.[\w-]+", parent):
        whole = f"{parent.removeprefix('models.')}.{name}"
        return f"A name with a dot needs quotes: [{child_key('models', whole)}]."
    return did_you_mean(name, known) or "This table takes no keys."


def _in_plain_words(message: str) -> str:
    message = message.replace(" | null", "").replace("Invalid enum value", "unknown value")
    for jargon, words in _PLAIN_WORDS.items():
        message = message.replace(jargon, words)
    return f"{message[:1].lower()}{message[1:]}."


def _value_remedy(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return did_you_mean("", map(str, kind.values))
    if isinstance(kind, inspect.UnionType):
        return _value_remedy(kind.types[0])
    if isinstance(kind, inspect.VarTupleType):
        return _value_remedy(kind.item_type)
    return "Correct the value."
