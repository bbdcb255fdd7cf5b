"""Tool definitions in a form that a template can show, or as a prompt of their own."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.parsing.arguments import Schema, resolve
from infermux.prompting.parsing.syntax import ToolSyntax

# Added to a name to get it past a template's filter, and removed from the prompt. Like a seam, it
# is half of a surrogate pair, which no valid text contains.
DISGUISE = "\udffe"
_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_UNIONS = ("anyOf", "oneOf")
_REWRITTEN = frozenset({*_UNIONS, "allOf", "$ref", "$defs", "definitions", "const", "items"})
_DEEPEST = 8
# References can multiply, so a tool is written out only up to this many schemas.
_MOST_NODES = 2000


def tool_prompt(tools: Iterable[Mapping[str, Any]], syntax: ToolSyntax) -> str:
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    example = syntax.write("tool_name", {"parameter": "value"}).strip()
    return (
        f"# Tools\n\nYou can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and JSON arguments exactly like this:\n{example}\n\n"
        "Then stop, and wait for the result. If you need no tool, just answer."
    )


def declare(tool: Mapping[str, Any], caps: TemplateCapabilities) -> dict[str, Any]:
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    parameters = dict(function.get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    if not caps.any_schema or caps.hides_keywords:
        parameters = _Simplifier(parameters, caps.hides_keywords).simplify(parameters, ())
    function["parameters"] = parameters
    return {"type": "function", "function": function}


class _Simplifier:
    """Gives each schema one type and a description. What that cannot say goes into the words."""

    def __init__(self, root: dict[str, Any], disguise: bool) -> None:
        self._root = root
        self._disguise = disguise
        self._left = _MOST_NODES

    def simplify(self, node: Any, above: tuple[object, ...]) -> dict[str, Any]:
        self._left -= 1
        schema = Schema(self._root, [node])
        cyclic = any(node is outer for outer in above)
        if cyclic or len(above) > _DEEPEST or self._left < 0:
            return {"type": "object", "description": f"Schema: {_json(node)}", "properties": {}}
        above = (*above, node)
        merged: dict[str, Any] = {}
        for branch in schema.branches:
            merged |= {key: value for key, value in branch.items() if key not in merged}
        types = schema.types()
        kinds = [kind for kind in types if kind in _TYPES]
        implied = "object" if "properties" in merged else "array" if "items" in merged else None
        kind = kinds[0] if kinds else implied or "string"
        plain = {key: value for key, value in merged.items() if key not in _REWRITTEN}
        notes = [str(merged.get("description") or "")]
        if choices := _choices(schema):
            notes.append(f"One of: {_json([self._followed(choice) for choice in choices])}")
            plain.pop("enum", None)
        elif len(kinds) > 1:
            notes.append(f"Type: {' or '.join(kinds)}.")
        elif not kinds and not implied:
            notes.append("Any JSON value.")
        elif "const" in merged:
            plain["enum"] = [merged["const"]]
        if "enum" in plain and not isinstance(plain.get("default", ""), str):
            notes.append(f"Default: {_json(plain.pop('default'))}.")
        plain |= {"type": kind, "description": " ".join(filter(None, notes))}
        if "null" in types:
            plain["nullable"] = True
        if node is self._root and not plain["description"]:
            del plain["description"]
        if isinstance(plain.get("additionalProperties"), dict):
            plain["additionalProperties"] = self.simplify(plain["additionalProperties"], above)
        if kind == "array" and merged.get("items"):
            plain["items"] = self.simplify(merged["items"], above)
            if not plain["items"]["description"]:
                del plain["items"]["description"]
        plain.pop("properties", None)
        plain.pop("required", None)
        return plain | self._members(schema, above) if kind == "object" else plain

    def _members(self, schema: Schema, above: tuple[object, ...]) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        for branch in schema.branches:
            if isinstance(known := branch.get("properties"), dict):
                nodes |= {key: node for key, node in known.items() if key not in nodes}
        members: dict[str, Any] = {
            "properties": {
                self._key(key): self.simplify(node, above) for key, node in nodes.items()
            }
        }
        lists = [branch.get("required") for branch in schema.branches]
        if _choices(schema):
            lists = lists[:1]
        if required := [key for keys in lists if isinstance(keys, list) for key in keys]:
            members["required"] = list(dict.fromkeys(self._key(str(key)) for key in required))
        return members

    def _followed(self, node: Any) -> Any:
        reference = node.get("$ref") if isinstance(node, dict) else None
        return (isinstance(reference, str) and resolve(self._root, reference)) or node

    def _key(self, key: str) -> str:
        return key + DISGUISE if self._disguise and key in _KEYWORDS else key


def _choices(schema: Schema) -> list[Any]:
    """The alternatives of a union, unless it only makes one schema nullable."""
    for branch in schema.branches:
        for keyword in _UNIONS:
            if isinstance(options := branch.get(keyword), list):
                real = [option for option in options if option != {"type": "null"}]
                if len(real) > 1:
                    return real
    return []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
