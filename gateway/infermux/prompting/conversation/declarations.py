"""Tool definitions: simplified so that a template can render them, or written as a prompt."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.parsing.arguments import SchemaView, resolve_ref
from infermux.prompting.parsing.syntax import ToolSyntax

# Appended to a parameter's name to get it past a template's keyword filter, and then removed from
# the prompt. It is a lone surrogate, which no valid text contains.
KEYWORD_SUFFIX = "\udffe"
_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_UNIONS = ("anyOf", "oneOf")
_REWRITTEN = frozenset({*_UNIONS, "allOf", "$ref", "$defs", "definitions", "const", "items"})
_MAX_DEPTH = 8
# References can expand exponentially, so only this many subschemas of a tool are inlined.
_MAX_SUBSCHEMAS = 2000


def tool_prompt(tools: Iterable[Mapping[str, Any]], syntax: ToolSyntax) -> str:
    """Write the system text that teaches the tools, for a template that does not declare them."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    example = syntax.write("tool_name", {"parameter": "value"}).strip()
    return (
        f"# Tools\n\nYou can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and JSON arguments exactly like this:\n{example}\n\n"
        "Then stop, and wait for the result. If you need no tool, just answer."
    )


def declare_tool(tool: Mapping[str, Any], caps: TemplateCapabilities) -> dict[str, Any]:
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    parameters = dict(function.get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    if not caps.allows_any_schema or caps.hides_keywords:
        parameters = _SchemaSimplifier(parameters, caps.hides_keywords).simplify(parameters, ())
    function["parameters"] = parameters
    return {"type": "function", "function": function}


class _SchemaSimplifier:
    """Gives each schema one type and a description, which states whatever the type cannot."""

    def __init__(self, root: dict[str, Any], suffix_keywords: bool) -> None:
        self._root = root
        self._suffix_keywords = suffix_keywords
        self._subschemas_left = _MAX_SUBSCHEMAS

    def simplify(self, node: Any, ancestors: tuple[object, ...]) -> dict[str, Any]:
        self._subschemas_left -= 1
        schema = SchemaView(self._root, [node])
        cyclic = any(node is outer for outer in ancestors)
        if cyclic or len(ancestors) > _MAX_DEPTH or self._subschemas_left < 0:
            return {"type": "object", "description": f"Schema: {_json(node)}", "properties": {}}
        ancestors = (*ancestors, node)
        merged: dict[str, Any] = {}
        for branch in schema.branches:
            merged |= {key: value for key, value in branch.items() if key not in merged}
        types = schema.types()
        kinds = [kind for kind in types if kind in _TYPES]
        implied = "object" if "properties" in merged else "array" if "items" in merged else None
        kind = kinds[0] if kinds else implied or "string"
        simple = {key: value for key, value in merged.items() if key not in _REWRITTEN}
        notes = [str(merged.get("description") or "")]
        if choices := _alternatives(schema):
            notes.append(f"One of: {_json([self._dereference(choice) for choice in choices])}")
            simple.pop("enum", None)
        elif len(kinds) > 1:
            notes.append(f"Type: {' or '.join(kinds)}.")
        elif not kinds and not implied:
            notes.append("Any JSON value.")
        elif "const" in merged:
            simple["enum"] = [merged["const"]]
        if "enum" in simple and not isinstance(simple.get("default", ""), str):
            notes.append(f"Default: {_json(simple.pop('default'))}.")
        simple |= {"type": kind, "description": " ".join(filter(None, notes))}
        if "null" in types:
            simple["nullable"] = True
        if node is self._root and not simple["description"]:
            del simple["description"]
        if isinstance(additional := simple.get("additionalProperties"), dict):
            simple["additionalProperties"] = self.simplify(additional, ancestors)
        if kind == "array" and merged.get("items"):
            simple["items"] = self.simplify(merged["items"], ancestors)
            if not simple["items"]["description"]:
                del simple["items"]["description"]
        simple.pop("properties", None)
        simple.pop("required", None)
        return simple | self._properties(schema, ancestors) if kind == "object" else simple

    def _properties(self, schema: SchemaView, ancestors: tuple[object, ...]) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        for branch in schema.branches:
            if isinstance(known := branch.get("properties"), dict):
                nodes |= {key: node for key, node in known.items() if key not in nodes}
        members: dict[str, Any] = {
            "properties": {
                self._suffixed(key): self.simplify(node, ancestors) for key, node in nodes.items()
            }
        }
        required_lists = [branch.get("required") for branch in schema.branches]
        if _alternatives(schema):
            required_lists = required_lists[:1]
        if required := [key for keys in required_lists if isinstance(keys, list) for key in keys]:
            members["required"] = list(dict.fromkeys(self._suffixed(str(key)) for key in required))
        return members

    def _dereference(self, node: Any) -> Any:
        reference = node.get("$ref") if isinstance(node, dict) else None
        return (isinstance(reference, str) and resolve_ref(self._root, reference)) or node

    def _suffixed(self, key: str) -> str:
        return key + KEYWORD_SUFFIX if self._suffix_keywords and key in _KEYWORDS else key


def _alternatives(schema: SchemaView) -> list[Any]:
    """Return the alternatives of a union, or none if it only makes one schema nullable."""
    for branch in schema.branches:
        for keyword in _UNIONS:
            if isinstance(options := branch.get(keyword), list):
                real = [option for option in options if option != {"type": "null"}]
                if len(real) > 1:
                    return real
    return []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
