"""From values as a model wrote them to JSON text, typed by the tool's schema where they are not."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infermux.prompting.parsing.scanner import Malformed
from infermux.prompting.parsing.values import Value, Word, parse_value

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?")
_PADDED = re.compile(r"(?:\+|(-))?([0-9]++)")
_LITERALS = {word: word.lower() for word in ("true", "false", "null", "True", "False")}
_LITERALS["None"] = "null"
_KINDS = {"t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object", '"': "string"}
# References can form cycles, or multiply.
_MOST_BRANCHES = 256


def resolve(root: Any, reference: str) -> Any:
    """What a `$ref` within `root` points to, or None."""
    head, *steps = reference.split("/")
    node = root if head == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


class Schema:
    """What a JSON Schema says about the type of one value. It may be silent, or invalid."""

    def __init__(self, root: Any = None, nodes: list[Any] | None = None) -> None:
        self._root = root
        self.branches: list[dict[str, Any]] = []
        waiting = [root] if nodes is None else nodes[::-1]
        while waiting and len(self.branches) < _MOST_BRANCHES:
            if not isinstance(node := waiting.pop(), dict):
                continue
            self.branches.append(node)
            if isinstance(reference := node.get("$ref"), str):
                waiting.append(resolve(root, reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(node.get(keyword))[::-1]

    def member(self, key: str) -> "Schema":
        nodes = []
        for branch in self.branches:
            known = branch.get("properties")
            named = isinstance(known, dict) and key in known
            nodes.append(branch["properties"][key] if named else branch.get("additionalProperties"))
        return Schema(self._root, nodes)

    def item(self) -> "Schema":
        return Schema(self._root, [branch.get("items") for branch in self.branches])

    def types(self) -> list[str]:
        found = []
        for branch in self.branches:
            if "type" in branch:
                found += [kind for kind in _listed(branch["type"]) if isinstance(kind, str)]
            else:
                values = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
                found += [_kind(json.dumps(value)) for value in values]
            if branch.get("nullable") is True:
                found.append("null")
        return list(dict.fromkeys(found))

    def admits(self, encoded: str) -> bool:
        kind, types = _kind(encoded), self.types()
        return kind in types or (kind == "integer" and "number" in types)


def encode(value: Value, schema: Schema) -> str:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, Word):
        return _word(value.text, schema)
    if isinstance(value, list):
        each = schema.item()
        return "[" + ", ".join([encode(item, each) for item in value]) + "]"
    return join({key: encode(item, schema.member(key)) for key, item in value.items()})


def join(members: Mapping[str, str]) -> str:
    """An object, from values that are JSON text already."""
    return "{" + ", ".join(f"{_string(key)}: {item}" for key, item in members.items()) + "}"


def encode_unquoted(text: str, schema: Schema, is_string: bool | None = None) -> str:
    """A value that stood between two tags. Some families say whether it is a string."""
    types = schema.types()
    if is_string or (is_string is None and types == ["string"]):
        return _string(text)
    # Where a string would do, only exact JSON of another permitted type is anything else.
    doubtful = is_string is None and (not types or "string" in types)
    value = parse_value(text)
    if value is None or (doubtful and (isinstance(value, str) or text != text.strip())):
        return _string(text)
    try:
        if doubtful and text not in _LITERALS:
            json.loads(text)
        encoded = encode(value, schema if is_string is None and not doubtful else Schema())
    except (Malformed, ValueError):
        return _string(text)
    return _string(text) if doubtful and types and not schema.admits(encoded) else encoded


def _word(text: str, schema: Schema) -> str:
    literal = text if _NUMBER.fullmatch(text) else _LITERALS.get(text)
    types = schema.types()
    if "string" in types and not (literal and (literal == "null" or schema.admits(literal))):
        return _string(text)
    if literal:
        return literal
    if {"integer", "number"} & set(types) and (padded := _PADDED.fullmatch(text)):
        return (padded[1] or "") + (padded[2].lstrip("0") or "0")
    raise Malformed


def _string(text: str) -> str:
    # Joins escaped surrogate pairs, and replaces the halves that no client could decode.
    whole = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return json.dumps(whole, ensure_ascii=False)


def _kind(encoded: str) -> str:
    return _KINDS.get(encoded[0]) or ("integer" if encoded.lstrip("-").isdigit() else "number")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
