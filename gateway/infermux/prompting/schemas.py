"""Rewrites JSON schemas from Zod, Pydantic and MCP servers so that a grammar can enforce them."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from infermux.core.errors import InvalidRequest
from infermux.core.record import Record
from infermux.core.request import JsonFormat
from infermux.prompting.grammar import json_grammar

JsonSchema = dict[str, Any]
# The keywords whose value is one subschema, a mapping of subschemas, or a list of them.
_SCHEMA_KEYS = ("items", "additionalItems", "additionalProperties")
_MAPPING_KEYS = ("properties", "patternProperties", "$defs", "definitions")
_LIST_KEYS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
# Any other format is only an annotation.
_ENFORCED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
# For each keyword, the values with which it constrains nothing.
_VACUOUS: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "minProperties": (0,),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
}
_UNENFORCEABLE = (
    *("not", "if", "then", "else", "propertyNames", "uniqueItems"),
    *("contains", "minContains", "maxContains", "unevaluatedProperties", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
# Whether these keywords can be enforced depends on their values, and on their sibling keywords.
_NEEDS_TRIAL = ("pattern", "multipleOf", "minProperties", "maxProperties", "patternProperties")
_MAX_TRIAL_COMPILES = 256
_ANY_TEXT = r'[^"\\\x00-\x1f]*'
_CLASS_RANGES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}


def subschemas(schema: object) -> Iterator[JsonSchema]:
    """Yield a schema and all its subschemas, parents first. The caller may edit each one."""
    if not isinstance(schema, dict):
        return
    yield schema
    parts = [schema.get(key) for key in _SCHEMA_KEYS]
    for key in _MAPPING_KEYS:
        parts += value.values() if isinstance(value := schema.get(key), dict) else ()
    for key in _LIST_KEYS:
        parts += value if isinstance(value := schema.get(key), list) else ()
    for part in parts:
        yield from subschemas(part)


def normalize_schema(schema: JsonSchema) -> JsonSchema:
    """Return an equivalent schema, without the keywords that constrain nothing."""
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        for keyword, vacuous in _VACUOUS.items():
            if keyword in part and part[keyword] in vacuous:
                del part[keyword]
        if "format" in part and part["format"] not in _ENFORCED_FORMATS:
            del part["format"]
        # OpenAPI's way to allow null.
        if part.pop("nullable", None) is True and isinstance(kind := part.get("type"), str):
            part["type"] = [kind, "null"]
    return schema


def relax_schema(schema: JsonSchema, dropped: Callable[[str], object] = str) -> JsonSchema:
    """Return a copy without the unenforceable keywords. `dropped` is called with each. Blocks."""
    if _compiles(schema := normalize_schema(schema)):
        return schema
    for part in subschemas(schema):
        for keyword in filter(part.__contains__, _UNENFORCEABLE):
            del part[keyword]
            dropped(keyword)
    doubtful = [(part, key) for part in subschemas(schema) for key in _NEEDS_TRIAL if key in part]
    for trial, (part, keyword) in enumerate(doubtful):
        if trial >= _MAX_TRIAL_COMPILES or not _compiles(_trial_schema(part, keyword)):
            del part[keyword]
            if keyword == "patternProperties":
                part.pop("additionalProperties", None)
            dropped(keyword)
    if not _compiles(schema):
        for part in subschemas(schema):
            if "oneOf" in part and "anyOf" not in part:
                part["anyOf"] = part.pop("oneOf")
                dropped("oneOf")
    return schema


def enforceable_format(wanted: JsonFormat, record: Record) -> JsonFormat:
    """Return the format that every engine is given, so that it means the same on each. Blocks."""
    schema = (
        normalize_schema(wanted.schema)
        if wanted.strict
        else relax_schema(wanted.schema, record.leave_out)
    )
    return structs.replace(wanted, schema=schema)


def anchored(schema: JsonSchema) -> JsonSchema:
    """Return a copy for an engine that matches `pattern` to a whole string, and not to a part."""
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        if isinstance(pattern := part.get("pattern"), str):
            before = "" if pattern.startswith("^") else _ANY_TEXT
            after = "" if re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) else _ANY_TEXT
            inner = pattern.removeprefix("^").removesuffix("" if after else "$")
            part["pattern"] = f"^{before}({_expand_classes(inner)}){after}$"
    return schema


def _expand_classes(pattern: str) -> str:
    """Replace `\\d` and `\\w` with character ranges, since llama-server does not know `\\d`."""

    def piece(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return re.sub(r"\\.", lambda escape: _CLASS_RANGES.get(escape[0], escape[0]), match[0])
        return f"[{_CLASS_RANGES[match[0]]}]" if match[0] in _CLASS_RANGES else match[0]

    return re.sub(r"\[(?:\\.|[^\]\\])*+\]|\\.", piece, pattern)


def _trial_schema(part: JsonSchema, keyword: str) -> JsonSchema:
    """Build a minimal schema that tests whether one keyword of `part` can be compiled."""
    if keyword == "pattern":
        return {"type": "string", keyword: part[keyword]}
    if keyword == "multipleOf":
        return {"type": "number", keyword: part[keyword]}
    own = {key: part[key] for key in (keyword, "required") if key in part}
    named = {
        key: dict.fromkeys(part[key], True)
        for key in ("properties", "patternProperties")
        if isinstance(part.get(key), dict)
    }
    return {"type": "object"} | own | named


def _compiles(schema: JsonSchema) -> bool:
    try:
        json_grammar(schema)
    except InvalidRequest:
        return False
    return True
