"""Each family's prompt for filling in the middle."""

import pytest

from infermux.prompting.infill import InfillTokens
from infermux.sdk import Infill

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (QWEN, [3, "a.py\nA", 3, "file\n", 0, "PM", 1, "S", 2]),
        (QWEN[:3], ["a.py\nA\n", 0, "PM", 1, "S", 2]),
        (["\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"], ["a.py\nA\n", 0, "PM", 1, "S", 2]),
        (["[PREFIX]", "[SUFFIX]"], ["a.py\nA\n", 1, "S", 0, "PM"]),
    ],
)
def test_layouts(names, layout):
    tokens = InfillTokens.among({name: at for at, name in enumerate(names)})
    assert tokens.layout(Infill("P", "S", (("a.py", "A"),)), "M") == layout


def test_part_of_a_family_is_none():
    assert InfillTokens.among({"<|fim_prefix|>": 1, "<fim_suffix>": 2, "<MID>": 3}) is None
