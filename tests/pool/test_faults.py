"""Every way to lose a machine, on both engines. tests/engines/test_pool.py has two of these."""

import contextlib

import httpx
import psutil
import pytest

from infermux.testing import wait_until
from tests.engines.variants import ENGINES
from tests.pool.small import check_losing_a_lender, request_in, small_pool
from tests.support import alive, text_of


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with small_pool(tmp_path_factory.mktemp("pool"), pool={"cache": 0, "timeout": 8}) as found:
        yield found


@pytest.mark.parametrize("phase", ["load", "reply"])
@pytest.mark.parametrize("how", ["killed", "server killed", "frozen", "cut off"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_lost_lender_costs_one_model(pool, engine, how, phase):
    check_losing_a_lender(pool, engine, how, phase)


@pytest.mark.parametrize("phase", ["load", "reply"])
@pytest.mark.parametrize("how", ["kill", "suspend"])
def test_a_lost_borrower_leaves_nothing_reserved(pool, how, phase):
    gateway = psutil.Process(pool.desk.process.pid)
    with contextlib.suppress(httpx.TransportError), request_in(phase, pool, "llamacpp"):
        children = gateway.children(recursive=True)
        assert pool.attic.reserved()
        getattr(gateway, how)()
        pool.cable.mend()
        try:
            pool.wait_until_all_is_free(pool.attic, pool.cellar)
        finally:
            gateway.kill()
    assert pool.attic.serves_its_own_model()
    wait_until(lambda: not any(alive(child.pid) for child in children))
    pool.desk.start().wait_for_peers()
    assert "Paris" in text_of(pool.answer("llamacpp"))
    pool.desk.admin("unload", model="llamacpp")
    pool.wait_until_all_is_free()
