"""Encodes a call's parsed values as JSON. The tool's schema gives the type of unquoted ones."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infermux.prompting.parsing.scanner import Malformed
from infermux.prompting.parsing.values import BareWord, Value, parse_value

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?")
_PADDED_INTEGER = re.compile(r"(?:\+|(-))?([0-9]++)")
_LITERALS = {word: word.lower() for word in ("true", "false", "null", "True", "False")}
_LITERALS["None"] = "null"
# The type of a JSON value, by its first character.
_TYPES = {"t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object", '"': "string"}
# References can form cycles, or expand exponentially.
_MAX_BRANCHES = 256


def resolve_ref(root: Any, reference: str) -> Any:
    """Return what a `$ref` within `root` points to, or None."""
    head, *steps = reference.split("/")
    node = root if head == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


class SchemaView:
    """What a JSON schema says about one value's type. The schema may be missing or invalid.

    `branches` has every subschema that applies to the value, through `$ref`s and unions.
    """

    def __init__(self, root: Any = None, nodes: list[Any] | None = None) -> None:
        self._root = root
        self.branches: list[dict[str, Any]] = []
        waiting = [root] if nodes is None else nodes[::-1]
        while waiting and len(self.branches) < _MAX_BRANCHES:
            if not isinstance(node := waiting.pop(), dict):
                continue
            self.branches.append(node)
            if isinstance(reference := node.get("$ref"), str):
                waiting.append(resolve_ref(root, reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(node.get(keyword))[::-1]

    def member(self, key: str) -> "SchemaView":
        nodes = []
        for branch in self.branches:
            known = branch.get("properties")
            named = isinstance(known, dict) and key in known
            nodes.append(branch["properties"][key] if named else branch.get("additionalProperties"))
        return SchemaView(self._root, nodes)

    def item(self) -> "SchemaView":
        return SchemaView(self._root, [branch.get("items") for branch in self.branches])

    def types(self) -> list[str]:
        found = []
        for branch in self.branches:
            if "type" in branch:
                found += [kind for kind in _as_list(branch["type"]) if isinstance(kind, str)]
            else:
                values = [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))
                found += [_json_type(json.dumps(value)) for value in values]
            if branch.get("nullable") is True:
                found.append("null")
        return list(dict.fromkeys(found))

    def allows(self, encoded: str) -> bool:
        kind, types = _json_type(encoded), self.types()
        return kind in types or (kind == "integer" and "number" in types)


def encode(value: Value, schema: SchemaView) -> str:
    if isinstance(value, str):
        return _encode_string(value)
    if isinstance(value, BareWord):
        return _encode_word(value.text, schema)
    if isinstance(value, list):
        each = schema.item()
        return "[" + ", ".join([encode(item, each) for item in value]) + "]"
    return json_object({key: encode(item, schema.member(key)) for key, item in value.items()})


def json_object(members: Mapping[str, str]) -> str:
    """Build a JSON object from values that are JSON text already."""
    return "{" + ", ".join(f"{_encode_string(key)}: {item}" for key, item in members.items()) + "}"


def encode_unquoted(text: str, schema: SchemaView, is_string: bool | None = None) -> str:
    """Encode a value that stood between two tags. Some families' markup gives `is_string`."""
    types = schema.types()
    if is_string or (is_string is None and types == ["string"]):
        return _encode_string(text)
    # If a string is allowed, the text is a string unless it is exact JSON of another allowed type.
    maybe_string = is_string is None and (not types or "string" in types)
    value = parse_value(text)
    if value is None or (maybe_string and (isinstance(value, str) or text != text.strip())):
        return _encode_string(text)
    try:
        if maybe_string and text not in _LITERALS:
            json.loads(text)
        encoded = encode(value, schema if is_string is None and not maybe_string else SchemaView())
    except (Malformed, ValueError):
        return _encode_string(text)
    if maybe_string and types and not schema.allows(encoded):
        return _encode_string(text)
    return encoded


def _encode_word(text: str, schema: SchemaView) -> str:
    literal = text if _NUMBER.fullmatch(text) else _LITERALS.get(text)
    types = schema.types()
    if "string" in types and not (literal and (literal == "null" or schema.allows(literal))):
        return _encode_string(text)
    if literal:
        return literal
    if {"integer", "number"} & set(types) and (padded := _PADDED_INTEGER.fullmatch(text)):
        return (padded[1] or "") + (padded[2].lstrip("0") or "0")
    raise Malformed


def _encode_string(text: str) -> str:
    # Join escaped surrogate pairs, and replace lone surrogates, which no client could decode.
    whole = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return json.dumps(whole, ensure_ascii=False)


def _json_type(encoded: str) -> str:
    return _TYPES.get(encoded[0]) or ("integer" if encoded.lstrip("-").isdigit() else "number")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
