"""JSON schemas as Zod, Pydantic and MCP servers write them, in a form that a grammar follows."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from infermux.core.errors import InvalidRequest
from infermux.core.record import Record
from infermux.core.request import JsonFormat
from infermux.prompting.grammar import json_grammar

Schema = dict[str, Any]
_ONE = ("items", "additionalItems", "additionalProperties")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
# Any other format is only an annotation.
_FORMATS = (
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
# The values with which a keyword rules nothing out.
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
# Whether these can be enforced depends on their values, and on what is beside them.
_DOUBTFUL = ("pattern", "multipleOf", "minProperties", "maxProperties", "patternProperties")
_MOST_TRIALS = 256
_ANY_TEXT = r'[^"\\\x00-\x1f]*'
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}


def subschemas(schema: object) -> Iterator[Schema]:
    """Each before its own parts, so that it may be changed meanwhile."""
    if not isinstance(schema, dict):
        return
    yield schema
    parts = [schema.get(key) for key in _ONE]
    for key in _BY_NAME:
        parts += value.values() if isinstance(value := schema.get(key), dict) else ()
    for key in _LISTS:
        parts += value if isinstance(value := schema.get(key), list) else ()
    for part in parts:
        yield from subschemas(part)


def plain(schema: Schema) -> Schema:
    """A copy that means the same."""
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        for keyword in (k for k, vacuous in _VACUOUS.items() if k in part and part[k] in vacuous):
            del part[keyword]
        if "format" in part and part["format"] not in _FORMATS:
            del part["format"]
        # OpenAPI's way to allow null.
        if part.pop("nullable", None) is True and isinstance(kind := part.get("type"), str):
            part["type"] = [kind, "null"]
    return schema


def relaxed(schema: Schema, dropped: Callable[[str], object] = str) -> Schema:
    """Without the keywords that cannot be enforced, of which `dropped` is told. Blocks."""
    if _compiles(schema := plain(schema)):
        return schema
    for part in subschemas(schema):
        for keyword in filter(part.__contains__, _UNENFORCEABLE):
            del part[keyword]
            dropped(keyword)
    doubtful = [(part, key) for part in subschemas(schema) for key in _DOUBTFUL if key in part]
    for trial, (part, keyword) in enumerate(doubtful):
        if trial >= _MOST_TRIALS or not _compiles(_alone(part, keyword)):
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


def enforceable(wanted: JsonFormat, record: Record) -> JsonFormat:
    """What every engine is given, so that a schema means the same on each. Blocks."""
    schema = plain(wanted.schema) if wanted.strict else relaxed(wanted.schema, record.leave_out)
    return structs.replace(wanted, schema=schema)


def anchored(schema: Schema) -> Schema:
    """A copy for an engine that matches a pattern against a whole string. JSON Schema searches."""
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        if isinstance(pattern := part.get("pattern"), str):
            before = "" if pattern.startswith("^") else _ANY_TEXT
            after = "" if re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) else _ANY_TEXT
            inner = pattern.removeprefix("^").removesuffix("" if after else "$")
            part["pattern"] = f"^{before}({_spelt_out(inner)}){after}$"
    return schema


def _spelt_out(pattern: str) -> str:
    """llama-server knows no `\\d`."""

    def piece(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), match[0])
        return f"[{_CLASSES[match[0]]}]" if match[0] in _CLASSES else match[0]

    return re.sub(r"\[(?:\\.|[^\]\\])*+\]|\\.", piece, pattern)


def _alone(part: Schema, keyword: str) -> Schema:
    """A keyword with what bears on it, and without the schemas below."""
    if keyword == "pattern":
        return {"type": "string", keyword: part[keyword]}
    if keyword == "multipleOf":
        return {"type": "number", keyword: part[keyword]}
    own = {key: part[key] for key in (keyword, "required") if key in part}
    named = {
        key: dict.fromkeys(part[key], True)
        for key in _BY_NAME[:2]
        if isinstance(part.get(key), dict)
    }
    return {"type": "object"} | own | named


def _compiles(schema: Schema) -> bool:
    try:
        json_grammar(schema)
    except InvalidRequest:
        return False
    return True
