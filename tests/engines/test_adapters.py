"""LoRAs on one loaded model."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from infermux.testing import run_gateway
from tests.assets.adapters import gguf_adapter
from tests.engines.comparing import CODE, run, smol_f32, unload
from tests.engines.variants import ENGINES, exact
from tests.support import error_of, instances

NAMES = ("m", "one", "two")


def first(gateway, name):
    """The first token's logprob, which no near tie can change, and the tokens that were cached."""
    reply = run(gateway, CODE[:480] + "# My favourite", model=name, max_tokens=1)
    return reply.logprobs.expected[0], reply.cached


@pytest.mark.parametrize("engine", ENGINES)
def test_each_changes_only_its_own_name_and_shares_no_cache(engine, tmp_path, folder):
    one, two = (gguf_adapter(tmp_path / f"{seed}.gguf", seed) for seed in (1, 2))
    alone = {"m": exact(engine, smol_f32()), "one": exact(engine, smol_f32(), adapter=one)}
    with run_gateway({"models": alone, "snapshots": {"enabled": False}}) as gateway:
        expected = {name: first(gateway, name)[0] for name in alone}
    models = {"m": exact(engine, smol_f32(), slots=2)}
    models |= {"one": {"from": "m", "adapter": one}, "two": {"from": "m", "adapter": two}}
    models["wrong"] = {"from": "m", "adapter": gguf_adapter(tmp_path / "x.gguf", 3, width=64)}
    with run_gateway({"models": models, "snapshots": {}}) as gateway:
        cold = {name: first(gateway, name) for name in NAMES}
        expected["two"] = cold["two"][0]
        assert min(abs(a - b) for a, b in combinations(expected.values(), 2)) > 0.03
        assert cold == {name: (pytest.approx(expected[name], abs=5e-3), 0) for name in NAMES}
        for _ in ("from slots and memory", "from disk"):
            with ThreadPoolExecutor(3) as pool:
                warm = list(pool.map(lambda name: first(gateway, name), NAMES))
            assert [value for value, _ in warm] == pytest.approx(
                [*map(expected.get, NAMES)], abs=5e-3
            )
            assert min(cached for _, cached in warm) > 128
            assert list(instances(gateway)) == ["m"]
            unload(gateway)
        message = error_of(gateway.chat(model="wrong"), 400, "invalid_request")
        assert "for another model" in message
        (tmp_path / "1.gguf").unlink()
        assert "1.gguf" in error_of(gateway.chat(model="one"), 400, "invalid_request")
        unload(gateway)
        gguf_adapter(tmp_path / "1.gguf", 2)
        assert first(gateway, "one") == (pytest.approx(expected["two"], abs=5e-3), 0)
