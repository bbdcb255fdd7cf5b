"""JSON schemas as llguidance grammars."""

import json
from collections.abc import Mapping
from typing import Any

from infermux.core.errors import InvalidRequest, quote

# llguidance follows references by recursion, and a few thousand levels overflow its stack.
_DEEPEST_REFERENCES = 2000


def invalid_schema(reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"The schema in `response_format` cannot be enforced: {quote(reason.strip(), 300)}.",
        "Correct or simplify the schema.",
        param="response_format",
    )


def json_grammar(schema: Mapping[str, Any]) -> str:
    """The grammar of a schema, or an error that says which part cannot be enforced. Blocks."""
    from llguidance import LLMatcher

    if _reference_depth(schema) > _DEEPEST_REFERENCES:
        raise invalid_schema("it has too many $refs, or they nest too deeply")
    # Free whitespace lets a weak model fill its whole reply with it.
    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=layout)
    except ValueError as error:
        raise invalid_schema(str(error)) from None
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise invalid_schema(messages[0])
    return grammar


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
