"""Reading YAML as llama-swap's Go library does. PyYAML follows an older version of YAML."""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
# The unquoted values that are not strings. `on`, `no`, `12:30` and dates all stay strings.
_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0[0-7]*|[1-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?(?:\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"(?:{text})\\Z")) for kind, text in _PLAIN_VALUES.items()]
    }


def load(text: str) -> Any:
    return yaml.load(text, _Loader)


def as_bool(value: object) -> object:
    """Convert YAML 1.1's yes, no, on and off, which llama-swap accepts where it expects a bool."""
    words = dict.fromkeys(("y", "yes", "on"), True) | dict.fromkeys(("n", "no", "off"), False)
    return words.get(value.lower(), value) if isinstance(value, str) else value


def as_text(value: object) -> str:
    """A macro's value as Go prints it."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
