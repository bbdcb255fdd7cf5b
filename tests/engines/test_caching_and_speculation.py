"""Restored state and speculation give what a cold, plain run gives."""

import contextlib

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.exact import EXACT_LLAMACPP
from tests.engines.test_llamacpp import mamba
from tests.engines.test_multimodal import llama_server
from tests.support import error_of, image_part, text_of

EXACT = EXACT_LLAMACPP | {"batch": 64}
PLAIN = EXACT | {"speculate": False}
CODE = "".join(f"def scale_{n}(value):\n    return value * {n}\n\n" for n in range(20))
EDIT = f"Repeat this code exactly.\n```python\n{CODE}```"


def smol_f32():
    return assets.reference_gguf("smol-f32", assets.smol_folder, "--outtype", "f32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Where this test's snapshots go."""
    assets.smol_gguf()
    monkeypatch.setattr("infermux.runtime.snapshots.store._folder", lambda: tmp_path / "snapshots")
    return tmp_path / "snapshots"


@contextlib.contextmanager
def serve(source, snapshots=None, options=EXACT, **keys):
    variant = {"source": str(source), "engine": "llamacpp", "context": 2048, "options": options}
    with run_gateway({"models": {"m": variant | keys}, "snapshots": snapshots or {}}) as gateway:
        yield gateway


def run(gateway, prompt, **fields):
    """The reply's text, its logprobs, and the tokens that were cached."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 16, "logprobs": 0} | fields
    reply = gateway.http.post("/v1/completions", json=body).raise_for_status().json()
    choice, usage = reply["choices"][0], reply["usage"]["prompt_tokens_details"]
    logprobs = pytest.approx(choice["logprobs"]["token_logprobs"], abs=5e-3)
    return choice["text"], logprobs, usage["cached_tokens"]


def cold(source, *prompts, **fields):
    found = []
    with serve(source, {"enabled": False}, PLAIN) as gateway:
        for prompt in prompts:
            text, logprobs, cached = run(gateway, prompt, **fields)
            found.append((text, logprobs.expected))
            assert cached == 0
            unload(gateway)
    return found


def unload(gateway):
    gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()


@pytest.mark.parametrize("model", [smol_f32, assets.tiny_gemma_gguf, mamba])
def test_a_conversation_survives_a_reused_slot_a_swap_and_a_restart(model):
    """400 tokens are far past tiny Gemma's window of 64."""
    turns, other = [list(range(1000, 1400 + 10 * turn)) for turn in range(4)], [9] * 200
    with serve(model(), slots=1) as gateway:
        run(gateway, turns[0], max_tokens=1)
        run(gateway, other, max_tokens=1)
        warm = [run(gateway, turns[1], max_tokens=1)]
        unload(gateway)
        warm.append(run(gateway, turns[2], max_tokens=1))
        assert gateway.metric("cache_restores_total", source="memory") == 2
    with serve(model()) as gateway:
        warm.append(run(gateway, turns[3]))
        assert gateway.metric("cache_restores_total", source="disk") == 1
    expected = cold(model(), *turns[1:3], max_tokens=1) + cold(model(), turns[3])
    assert [reply[:2] for reply in warm] == expected
    assert all(reply[2] >= len(before) - 32 for reply, before in zip(warm, turns, strict=False))


@pytest.mark.parametrize(
    ("model", "first"), [(smol_f32, 1), (assets.tiny_gemma_gguf, 2), (mamba, 2)]
)
def test_a_new_conversation_reuses_a_shared_system_prompt(model, first):
    """A state that cannot be rewound is saved where two prompts have been seen to part."""
    prompts = [[*range(1000, 1300), *range(start, start + 200)] for start in (2000, 3000, 4000)]
    with serve(model()) as gateway:
        warm = [(run(gateway, prompt), unload(gateway))[0] for prompt in prompts]
    assert [reply[2] for reply in warm] == [0] * first + [300] * (3 - first)
    assert [warm[-1][:2]] == cold(model(), prompts[-1])


def test_two_agents_with_one_long_system_prompt_keep_their_own_turns():
    prompts = [[*range(1000, 2700), *range(start, start + 150)] for start in (3000, 4000)]
    with serve(assets.tiny_gemma_gguf(), options={"swa_full": True}, context=4096) as gateway:
        cached = [run(gateway, prompt, max_tokens=1)[2] for prompt in prompts * 2]
    assert cached == [0, 1700, 1849, 1849]


def test_a_damaged_or_unwanted_snapshot_is_not_used(folder):
    prompt, source = list(range(1000, 1400)), assets.tiny_gemma_gguf()
    with serve(source, {"enabled": False}) as gateway:
        expected = run(gateway, prompt)[0]
    assert not folder.exists()
    with serve(source) as gateway:
        run(gateway, prompt)
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    for options in (EXACT | {"kv_type": "f16"}, EXACT):
        with serve(source, options=options) as gateway:
            text, _, cached = run(gateway, prompt)
        assert cached == 0
    assert (text, file.exists()) == (expected, False)


def test_a_restore_makes_room_in_a_full_cache():
    prompts = [list(range(start, start + 300)) for start in (1000, 2000, 3000)]
    with serve(smol_f32(), context=768) as gateway:
        first, second = ([run(gateway, p, max_tokens=4) for p in prompts] for _ in range(2))
    assert [reply[2] for reply in second] == [299] * 3
    assert [reply[0] for reply in first] == [reply[0] for reply in second]


def test_a_snapshot_tells_two_images_apart():
    def cached(colour):
        parts = [
            {"type": "text", "text": "Look. " * 100},
            image_part(colour),
            {"type": "text", "text": "What colour is this image?"},
        ]
        reply = gateway.chat(
            messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=12
        )
        assert colour in text_of(reply).lower()
        unload(gateway)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serve(assets.smolvlm_gguf(), options={}) as gateway:
        assert 0 == cached("red") < 150 < cached("blue") < cached("red") - 64


def test_an_isolated_engine_saves_to_disk(tmp_path, monkeypatch):
    source = assets.tiny_gemma_gguf()
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    with serve(source, isolation="process") as gateway:
        run(gateway, list(range(1000, 1400)))
        unload(gateway)
        assert run(gateway, list(range(1000, 1410)))[2] >= 384
        assert gateway.metric("cache_restores_total", source="disk") == 1


def test_llama_server_gets_its_slots_back(folder):
    """A cold prompt rounds differently, so a restored slot is held to one that never left."""
    variant, replies = llama_server(assets.smol_gguf(), context=1024), []
    for requests in (2, 1, 1):
        with run_gateway({"models": {"m": variant}, "snapshots": {}}) as gateway:
            replies += [run(gateway, CODE, max_tokens=8) for _ in range(requests)]
    first, (text, logprobs, cached), *restored = replies
    assert (first[2], cached > 250) == (0, True)
    assert restored == [(text, logprobs.expected, cached)] * 2
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.8, "seed": 3, "frequency_penalty": 0.1}])
def test_speculation_changes_no_token(fields):
    prompt, fields = CODE, fields | {"max_tokens": 80}
    with serve(smol_f32()) as gateway:
        assert [run(gateway, prompt, **fields)[:2]] == cold(smol_f32(), prompt, **fields)
        assert gateway.metric("draft_tokens_total", outcome="accepted") > 20
        assert gateway.metric("draft_tokens_total", outcome="rejected") > 0


def test_drafts_are_taken_back_past_a_sliding_window():
    """It picks between two tokens at random, so half of all guesses are right."""
    source, prompt = assets.tiny_gemma_gguf(), list(range(1000, 1100))
    fields = {"max_tokens": 300, "logit_bias": {"5000": 100, "6000": 100}}
    fields |= {"temperature": 4, "seed": 1, "min_p": 0.001}
    with serve(source) as gateway:
        assert [run(gateway, prompt, **fields)[:2]] == cold(source, prompt, **fields)
        for outcome in ("accepted", "rejected"):
            assert gateway.metric("draft_tokens_total", outcome=outcome) > 5


def test_a_draft_model_drafts_prose():
    prompt, fields = "Once upon a time, in a land far", {"max_tokens": 32}
    with serve(smol_f32(), draft=str(assets.smol_gguf())) as gateway:
        assert [run(gateway, prompt, **fields)[:2]] == cold(smol_f32(), prompt, **fields)
        assert gateway.metric("draft_tokens_total", outcome="accepted") > 5
    with serve(smol_f32(), draft=str(assets.tiny_gemma_gguf())) as gateway:
        assert "another vocabulary" in error_of(gateway.chat(), 400, "invalid_model")
    variant = llama_server(smol_f32(), context=512, draft=assets.SMOL)
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "Paris" in text_of(
            gateway.chat("What is the capital of France?", temperature=0, max_tokens=12)
        )


def test_a_busy_batch_drafts_nothing():
    body = {"prompt": CODE, "temperature": 0, "max_tokens": 40, "n": 4}
    with serve(assets.smol_gguf()) as gateway:
        gateway.http.post("/v1/completions", json=body).raise_for_status()
        assert (
            gateway.metric("draft_tokens_total")
            < 16
            < gateway.metric("tokens_total", kind="completion")
        )
