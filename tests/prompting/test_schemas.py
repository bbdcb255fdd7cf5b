"""Schemas as generators write them."""

import pytest

from infermux.prompting.schemas import normalize_schema, relax_schema
from infermux.sdk import InvalidRequest, json_grammar

TEXT = {"type": "string"}


def inside(part):
    return {"type": "object", "properties": {"a": part, "not": {"enum": [1]}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "object", "propertyNames": TEXT}, {"type": "object"}),
        (TEXT | {"format": "path"}, TEXT),
        (TEXT | {"format": "date"}, TEXT | {"format": "date"}),
        (TEXT | {"nullable": True}, {"type": ["string", "null"]}),
        ({"type": "array", "uniqueItems": False}, {"type": "array"}),
    ],
)
def test_even_a_strict_schema_may_have_these(written, meant):
    assert normalize_schema(inside(written)) == inside(meant)
    assert json_grammar(inside(meant))


@pytest.mark.parametrize(
    ("kept", "keyword", "value"),
    [
        ({"type": "array", "maxItems": 3}, "uniqueItems", True),
        (TEXT | {"maxLength": 9}, "pattern", r"^(?!\.)\w+$"),
        (TEXT | {"pattern": "^a"}, "not", {"const": "ab"}),
        ({"type": "object"}, "propertyNames", {"pattern": "^a"}),
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(kept, keyword, value):
    schema, dropped = inside(kept | {keyword: value}), []
    with pytest.raises(InvalidRequest):
        json_grammar(normalize_schema(schema))
    assert (relax_schema(schema, dropped.append), dropped) == (inside(kept), [keyword])
    assert json_grammar(inside(kept))


def test_choices_that_overlap_become_any_of():
    choices = [TEXT, TEXT | {"maxLength": 1}]
    assert relax_schema({"oneOf": choices}) == {"anyOf": choices}
