"""A restored conversation gives what a cold run gives."""

import pytest

from tests import assets
from tests.assets import llama_cpp
from tests.assets.hybrids import tiny_hybrid
from tests.engines.comparing import EXACT, cold, run, serve, smol_f32, unload
from tests.engines.exact import EXACT_OPENVINO
from tests.engines.test_llamacpp import mamba
from tests.support import image_part, text_of

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize("model", [smol_f32, assets.tiny_gemma_gguf, mamba, tiny_hybrid])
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
    ("model", "first"), [(smol_f32, 1), (assets.tiny_gemma_gguf, 2), (mamba, 2), (tiny_hybrid, 2)]
)
def test_a_new_conversation_reuses_a_shared_system_prompt(model, first):
    """These are not chats, so a checkpoint is made where two of them have been seen to part."""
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
    file = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    for options in (EXACT | {"kv_type": "f16"}, EXACT):
        with serve(source, options=options) as gateway:
            text, _, cached, _ = run(gateway, prompt)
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
    llama_cpp.install_into(tmp_path)
    with serve(source, isolation="process") as gateway:
        run(gateway, list(range(1000, 1400)))
        unload(gateway)
        assert run(gateway, list(range(1000, 1410)))[2] >= 384
        assert gateway.metric("cache_restores_total", source="disk") == 1


def test_openvino_keeps_a_conversation_too():
    """Prompts part, and end, inside its blocks of 32 tokens."""
    turns = [[*range(1000, 1300 + 40 * turn)] for turn in range(3)]
    turns += [[*turns[0][:205], *range(2000, 2100)], turns[2]]
    keys = {"engine": "openvino", "slots": 2, "context": 512}
    with serve(
        assets.smol_ir(), {"enabled": False}, EXACT_OPENVINO | {"pipeline": "batching"}, **keys
    ) as genai:
        expected = [run(genai, turn, max_tokens=1) for turn in turns]
    with serve(assets.smol_ir(), options=EXACT_OPENVINO, **keys) as gateway:
        warm = [run(gateway, turns[0], max_tokens=1)]
        run(gateway, [9] * 400, max_tokens=1)
        warm.append(run(gateway, turns[1], max_tokens=1))
        assert gateway.metric("cache_restores_total", source="memory") == 1
    with serve(assets.smol_ir(), options=EXACT_OPENVINO, **keys) as gateway:
        warm += [run(gateway, turn, max_tokens=1) for turn in turns[2:]]
        assert gateway.metric("cache_restores_total", source="disk") == 1
    assert [reply.cached for reply in warm] == [0, 300, 340, 205, 379]
    # OpenVINO quantises activations, so it rounds coarsely even here.
    logprobs = [[reply.logprobs.expected[0] for reply in replies] for replies in (warm, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.1)
