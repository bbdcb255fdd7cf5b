import pytest

from tests.engines.test_swapping import LONG, check_footprint


@pytest.mark.parametrize("model", LONG)
def test_estimates_and_reservations_are_near_the_footprint(model):
    check_footprint(model)
