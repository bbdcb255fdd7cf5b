"""Both in-process engines, within one budget."""

import pytest

from benchmarks import memory


def test_the_engines_take_turns_under_traffic_and_no_request_fails():
    _, replies = memory.swap(6)
    assert replies > 6


@pytest.mark.parametrize("model", memory.MODELS)
def test_estimates_and_reservations_are_near_the_footprint(model):
    engine, source = memory.MODELS[model]
    estimate, reserved, footprint = memory.estimate_and_footprint(engine, source())
    assert estimate == pytest.approx(footprint, rel=0.25)
    assert reserved == pytest.approx(footprint, rel=0.25)
