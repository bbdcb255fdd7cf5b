"""Both in-process engines, within one budget."""

import pytest

from benchmarks import memory
from tests import assets


def test_the_engines_take_turns_under_traffic_and_no_request_fails():
    sizes, replies = memory.swap(6)
    for model, texts in replies.items():
        # Six swaps take at least three loads of each model, and each load serves a request.
        assert len(texts) >= 3, model
        assert [text for text in texts if "Paris" not in text] == []
    # If unloading either model kept its memory, each round would add at least its weights.
    assert sizes[-1] - sizes[0] < assets.smol_gguf().stat().st_size, sizes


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
