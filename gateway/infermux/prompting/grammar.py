"""JSON schemas as llguidance grammars."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infermux.core.errors import InvalidRequest, quote

# llguidance follows references by recursion, and a few thousand levels overflow its stack.
_DEEPEST_REFERENCES = 2000


def invalid_schema(reason: str, tool: str | None = None) -> InvalidRequest:
    where = "" if tool is None else f" of the tool {quote(tool)}"
    return InvalidRequest(
        f"The JSON schema{where} cannot be enforced: {quote(reason.strip(), 300)}.",
        "Correct or simplify the schema.",
        param="response_format" if tool is None else "tools",
    )


def json_grammar(schema: Mapping[str, Any], tool: str | None = None) -> str:
    """The grammar of a schema, or an error that says which part cannot be enforced. Blocks."""
    from llguidance import LLMatcher

    if _reference_depth(schema) > _DEEPEST_REFERENCES:
        raise invalid_schema("it has too many $refs, or they nest too deeply", tool)
    # Free whitespace lets a weak model fill its whole reply with it.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=layout)
    except ValueError as error:
        raise invalid_schema(str(error), tool) from None
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise invalid_schema(messages[0], tool)
    return grammar


def violation(schema: Mapping[str, Any], text: str) -> str | None:
    """How JSON text breaks a schema. Patterns go unchecked, since Python's can take for ever."""
    import jsonschema
    import referencing

    unchecked = dict.fromkeys(("pattern", "patternProperties"), lambda *_: None)
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, unchecked)  # type: ignore[no-untyped-call]
    try:
        # An empty registry fetches no $ref.
        errors = validator(schema, registry=referencing.Registry()).iter_errors(json.loads(text))
        return next((str(e.message) for e in errors if "patternProperties" not in e.schema), None)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error})"
    except Exception:
        # The schema is in an older dialect that this validator cannot judge.
        return None


def fits(schema: Mapping[str, Any], text: str, *, or_unsure: bool) -> bool:
    """Whether JSON text matches a schema. `or_unsure` decides if it has patterns."""
    unsure = re.search(r'"(pattern|format)": "|"patternProperties": ', json.dumps(schema))
    return (or_unsure or not unsure) and violation(schema, text) is None


def _reference_depth(schema: Mapping[str, Any]) -> int:
    """How deep the schema would be if each reference led on to all the others."""
    deepest: dict[str, int] = {}
    pending: list[tuple[object, int]] = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            if isinstance(target := value.get("$ref"), str):
                deepest[target] = max(depth, deepest.get(target, 0))
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1) for item in value]
    return sum(deepest.values())
