"""A program that was written against a release keeps working."""

import contextlib
import json
import struct

import pytest

from infermux import sdk
from infermux.testing import run_gateway
from tests.compatibility import scenes, surface


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_released_is_still_there(release, part):
    then = json.loads((release / f"{part}.json").read_text())
    now = json.loads(json.dumps(surface.PARTS[part]()))
    assert then
    assert surface.broken(then, now) == []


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


class BareModel:
    async def generate(self, request):
        yield sdk.Started()
        yield sdk.TextDelta("Hello.")
        yield sdk.Finish("stop")

    async def embed(self, task):
        return sdk.Embeddings([[3.0, 4.0]])

    died = sdk.Model.died


class BareEngine:
    """Has the members that the first release asked for, and inherits none that came later."""

    name, formats, last_resort, libraries = "bare", (), False, ()
    options, device_kinds = sdk.Engine.options, ("cpu",)

    def unavailable(self):
        return None

    async def refuses(self, device):
        return None

    async def inspect(self, variant):
        return sdk.Capabilities(operations=frozenset({"generate", "embed"}))

    def open(self, variant, placement):
        return contextlib.nullcontext(BareModel())

    @sdk.hookimpl
    def infermux_engines(self):
        return [self]


def test_an_engine_need_subclass_nothing():
    with run_gateway({"models": {"m": {"engine": "bare"}}}, [BareEngine()]) as gateway:
        assert gateway.chat().json()["choices"][0]["message"]["content"] == "Hello."
        (vector,) = gateway.http.post("/v1/embeddings", json={"input": "a"}).json()["data"]
    assert vector["embedding"] == pytest.approx([0.6, 0.8])


@pytest.fixture
def program(tmp_path):
    """An ExecuTorch program with no methods."""
    path = tmp_path / "m.pte"
    path.write_bytes(struct.pack("<I4sHHi", 12, b"ET12", 4, 4, 4).ljust(64, b"\0"))
    return path


def test_weights_that_are_made_by_hand_can_be_read(program):
    weights = sdk.Weights(format="pte", path=program, files=(program,))
    assert isinstance(sdk.read_program(program), sdk.Program)
    assert sdk.read_metadata(weights).operation == "generate"
    assert sdk.side_folder(weights) == program.parent


def test_an_engine_that_is_tested_alone_gets_any_released_format(program):
    with scenes.reading(program, "pte") as (gateway, _):
        assert gateway.chat().status_code == 200


def test_a_parser_is_found_by_its_name():
    parser = sdk.OutputParser("hermes", [sdk.Tool("f")])
    (call,) = parser.feed('<tool_call>{"name": "f", "arguments": {}}</tool_call>') + parser.finish()
    assert (call.name, call.arguments) == ("f", "{}")
