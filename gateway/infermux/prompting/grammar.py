"""Compiles JSON schemas to llguidance grammars, and validates JSON text against them."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from infermux.core.errors import InvalidRequest, quote

# llguidance follows references by recursion, and a few thousand levels overflow its stack.
_MAX_REFERENCE_DEPTH = 2000
# A small schema can make validation take for ever: through references that expand exponentially, or
# through the keywords that run Python's regular expressions.
_MAX_REFERENCES_FOLLOWED = 5000
_SLOW_KEYWORDS = ("pattern", "patternProperties", "unevaluatedProperties", "unevaluatedItems")
# Finds the keywords that `_first_error` skips, which leave the result of `matches_schema` unsure.
_UNSURE = re.compile(r'"(pattern|format)": "|"(patternProperties|unevaluated(Properties|Items))": ')


def invalid_schema(reason: str, tool: str | None = None) -> InvalidRequest:
    where = "" if tool is None else f" of the tool {quote(tool)}"
    return InvalidRequest(
        f"The JSON schema{where} cannot be enforced: {quote(reason.strip(), 300)}.",
        "Correct or simplify the schema.",
        param="response_format" if tool is None else "tools",
    )


def json_grammar(schema: Mapping[str, Any], tool: str | None = None) -> str:
    """Compile a schema, or raise an error that says which part cannot be enforced. Blocks."""
    from llguidance import LLMatcher

    if _reference_depth(schema) > _MAX_REFERENCE_DEPTH:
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
    """Describe how JSON text breaks a schema. Return None if a quick check finds no error."""
    try:
        return _first_error(schema, text)
    except _CannotValidate:
        return None


def matches_schema(schema: Mapping[str, Any], text: str, *, or_unsure: bool) -> bool:
    """Whether JSON text matches a schema. If that cannot be checked, return `or_unsure`."""
    if not or_unsure and _UNSURE.search(json.dumps(schema)):
        return False
    try:
        return _first_error(schema, text) is None
    except _CannotValidate:
        return or_unsure


class _CannotValidate(Exception):
    """The schema is in an older dialect, is broken, or would take too long."""


def _first_error(schema: Mapping[str, Any], text: str) -> str | None:
    import jsonschema
    import referencing

    base, followed = jsonschema.Draft202012Validator, itertools.count()

    def reference(*arguments: Any) -> Any:
        if next(followed) > _MAX_REFERENCES_FOLLOWED:
            raise _CannotValidate
        return base.VALIDATORS["$ref"](*arguments)

    def additional(validator: Any, allowed: Any, value: Any, node: Any) -> Any:
        if "patternProperties" in node:
            return None
        return base.VALIDATORS["additionalProperties"](validator, allowed, value, node)

    def without_dialect(node: dict[str, Any]) -> dict[str, Any]:
        """Remove `$schema`, which would select that dialect's own validator, with no limits."""
        if isinstance(node.get("$schema"), str):
            del node["$schema"]
        return node

    keywords = {"$ref": reference, "$dynamicRef": reference, "additionalProperties": additional}
    keywords |= dict.fromkeys(_SLOW_KEYWORDS, lambda *_: None)
    validator = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
    try:
        plain = json.loads(json.dumps(schema), object_hook=without_dialect)
        # An empty registry fetches no $ref.
        errors = validator(plain, registry=referencing.Registry()).iter_errors(json.loads(text))
        return next((str(error.message) for error in errors), None)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error})"
    except Exception:
        raise _CannotValidate from None


def _reference_depth(schema: Mapping[str, Any]) -> int:
    """Return how deep the schema would be if its references all formed one chain."""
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
