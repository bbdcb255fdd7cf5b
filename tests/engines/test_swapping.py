"""Both in-process engines, within one budget."""

import pytest

from benchmarks import memory


def test_the_engines_take_turns_under_traffic_and_no_request_fails():
    _, replies = memory.swap(6)
    assert replies > 6


# OpenVINO takes minutes over SmolLM2's prompts, so tests/heavy has those.
LONG = [name for name in memory.MODELS if name.startswith("SmolLM2") and name.endswith("openvino")]


@pytest.mark.parametrize("model", [name for name in memory.MODELS if name not in LONG])
def test_estimates_and_reservations_are_near_the_footprint(model):
    check_footprint(model)


def check_footprint(model):
    engine, source = memory.MODELS[model]
    estimate, reserved, footprint = memory.estimate_and_footprint(engine, source())
    assert estimate == pytest.approx(footprint, rel=0.25)
    assert reserved == pytest.approx(footprint, rel=0.25)
