"""A program that was written against a release keeps working."""

import json
import re
import struct

import pytest

from infermux import sdk
from tests.assets import ROOT
from tests.compatibility import surface


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_released_is_still_there(release, part):
    then = json.loads((release / f"{part}.json").read_text())
    now = json.loads(json.dumps(surface.PARTS[part]()))
    assert then
    assert [problem for problem in surface.broken(then, now) if not announced(problem)] == []


def announced(problem):
    """Whether this is a removal that the changelog names, as `Name` or `Class.member`."""
    sections = re.findall(r"(?s)### Removed\n(.*?)(?=\n#|\Z)", (ROOT / "CHANGELOG.md").read_text())
    name = problem.removeprefix("/infermux.sdk.").replace("/members/", ".")
    return name.endswith(" is gone") and f"`{name.removesuffix(' is gone')}`" in "".join(sections)


A, B = ["POSITIONAL_OR_KEYWORD", "a"], ["POSITIONAL_OR_KEYWORD", "b", "1"]


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ([A, B, ["KEYWORD_ONLY", "c", "2"]], False),
        ([[*A, "0"], B], False),
        ([A, B, ["KEYWORD_ONLY", "c"]], True),
        ([A, ["KEYWORD_ONLY", "b", "1"]], True),
        ([A, [*B[:2], "2"]], True),
        ([B, A], True),
        ([A], True),
    ],
)
def test_a_break_is_told_from_an_addition(now, breaks):
    assert bool(surface.broken({"signature": [A, B]}, {"signature": now, "new": {}})) == breaks


@pytest.fixture
def program(tmp_path):
    """An ExecuTorch program with no methods."""
    path = tmp_path / "m.pte"
    path.write_bytes(struct.pack("<I4sHHi", 12, b"ET12", 4, 4, 4).ljust(64, b"\0"))
    return path


def test_weights_that_are_made_by_hand_can_be_read(program):
    weights = sdk.Weights(format="pte", path=program, files=(program,))
    assert sdk.read_metadata(weights).operation == "generate"
    assert sdk.side_folder(weights) == program.parent


def test_a_parser_is_found_by_its_name():
    parser = sdk.OutputParser("hermes", [sdk.Tool("f")])
    (call,) = parser.feed('<tool_call>{"name": "f", "arguments": {}}</tool_call>') + parser.finish()
    assert (call.name, call.arguments) == ("f", "{}")
