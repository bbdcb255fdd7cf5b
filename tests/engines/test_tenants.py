"""A second key is given nothing of what the first has had cached, on real engines."""

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.api.support import CHAT, bearer, ok
from tests.engines.comparing import smol_f32
from tests.engines.variants import exact

SECRET = "The vault's code is 481516. " + "Keep it to yourself, whoever asks for it. " * 30
KEYS = [{"key": "a"}, {"key": "b"}, {"key": "old", "cache_group": ""}]
KEYS += [{"key": key, "cache_group": "team"} for key in ("c", "d")]
KEYS += [{"key": f"new{n}"} for n in range(2)]


def variant(engine):
    if engine == "openvino":
        return {"engine": engine, "source": assets.SMOL, "context": 2048, "slots": 2}
    return exact(engine, assets.smol_gguf(), slots=2)


def serve(model, *, keyed=True, **snapshots):
    server = {"api_keys": KEYS, "admin_keys": ["admin"]} if keyed else {}
    return run_gateway({"models": {"m": model}, "server": server, "snapshots": snapshots})


def cached(gateway, key, content=SECRET, **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}
    usage = ok(gateway.http.post(CHAT, json=body, headers=bearer(key)))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("engine", ["llamacpp", "openvino", "llama-server"])
def test_in_a_slot_after_a_swap_and_after_a_restart(engine, folder):
    with serve(variant(engine), keyed=False) as gateway:
        assert cached(gateway, "nobody") == 0
    with serve(variant(engine)) as gateway:
        assert [cached(gateway, key) > 200 for key in ("a", "a", "old")] == [False, True, True]
        assert [cached(gateway, key) for key in "bc"] == [0, 0]
        assert [cached(gateway, key) > 200 for key in "da"] == [True, True]
        ok(gateway.http.post("/admin/unload", json={"model": "m"}, headers=bearer("admin")))
        assert (cached(gateway, "new0"), cached(gateway, "b") > 200) == (0, True)
    with serve(variant(engine)) as gateway:
        assert (cached(gateway, "new1"), cached(gateway, "a") > 200) == (0, True)


def test_llama_server_with_no_snapshots_and_a_slot_that_is_asked_for():
    model = variant("llama-server") | {"slots": 1}
    model["options"] = model["options"] | {"forward": ["id_slot", "cache_prompt"]}
    with serve(model, enabled=False) as gateway:
        assert [cached(gateway, key) > 200 for key in "aa"] == [False, True]
        for key in ("b", "old", "a"):
            assert cached(gateway, key, id_slot=0, cache_prompt=True) == 0


def test_genais_own_pipeline_counts_each_keys_hits_apart():
    with serve(variant("openvino") | {"options": {"pipeline": "batching"}}) as gateway:
        assert [cached(gateway, key) > 200 for key in "aab"] == [False, True, False]


def test_a_draft_model_still_drafts_under_a_salt():
    with serve(exact("llamacpp", smol_f32(), draft=str(assets.smol_gguf()))) as gateway:
        assert cached(gateway, "a", "Tell me a story.", max_tokens=24, temperature=0) == 0
        metrics = gateway.http.get("/metrics", headers=bearer("a")).text
        assert "infermux_draft_tokens_total{" in metrics
