"""llama-server keeps its conversations, and drafts."""

import contextlib
import secrets

import pytest

from infermux.runtime.snapshots import files
from infermux.testing import run_gateway
from tests import assets
from tests.assets.hybrids import hybrid_head, hybrid_with_head, tiny_hybrid
from tests.engines.comparing import CODE, run, unload
from tests.engines.test_checkpoints import SHORT, conversation, prefilled_again, user
from tests.engines.test_multimodal import llama_server
from tests.support import error_of

pytestmark = pytest.mark.usefixtures("folder")


@contextlib.contextmanager
def serve(source, options=None, **keys):
    variant = llama_server(source, **{"context": 2048} | keys)
    variant["options"] |= options or {}
    with run_gateway({"models": {"m": variant}, "snapshots": {}}) as gateway:
        yield gateway


def test_a_slot_comes_back_after_a_restart_even_as_the_first_release_saved_it(folder):
    """A cold prompt rounds differently, so a restored slot is held to one that never left."""
    with serve(assets.smol_gguf()) as gateway:
        first, kept = (run(gateway, CODE, max_tokens=8) for _ in range(2))
    assert (first.cached, kept.cached > 250) == (0, True)
    (file,) = folder.iterdir()
    state = bytes(files.read_state(file))
    for old in (False, True):
        if old:
            (file,) = folder.iterdir()
            name = [secrets.randbits(63)]
            files.write(file, name, 1, len(state), lambda out: out.__setitem__(slice(None), state))
        with serve(assets.smol_gguf()) as gateway:
            assert run(gateway, CODE, max_tokens=8) == kept._replace(logprobs=kept[1].expected)
            assert gateway.metric("cache_restores_total", source="disk") == 1


@pytest.mark.parametrize("model", [assets.smol_gguf, tiny_hybrid, assets.tiny_gemma_gguf])
@pytest.mark.parametrize("limit", ["slots", "cache", "swaps"])
def test_two_conversations_take_turns_with_room_for_one(model, limit):
    others = [[user("Another matter. " * 120), *talk[2:]] for talk in conversation(3)]
    options, context = {"parallel": 1 if limit == "slots" else 4}, 768 if limit == "cache" else 2048
    turns = {"ours": [], "theirs": []}
    with serve(model(), options, context=context) as gateway:
        for talks in zip(conversation(3), others, strict=True):
            for replies, talk in zip(turns.values(), talks, strict=True):
                replies.append(run(gateway, talk, **SHORT))
                if limit == "swaps":
                    unload(gateway)
        assert gateway.metric("cache_restores_total", source="disk") >= 3
    assert max(again for replies in turns.values() for again in prefilled_again(replies)) <= 32


def test_two_agents_share_a_system_prompt_and_then_have_a_slot_each():
    agents = [conversation(3, f"{name}: " + "Be thorough. " * 60) for name in ("Ann", "Bo")]
    with serve(assets.smol_gguf()) as gateway:
        first, second = zip(
            *([run(gateway, t, **SHORT) for t in ts] for ts in zip(*agents, strict=True)),
            strict=True,
        )
        assert gateway.metric("cache_restores_total", source="disk") == 1
    assert second[0].cached > 250
    assert max(*prefilled_again(first), *prefilled_again(second)) <= 32


@pytest.mark.parametrize(
    ("model", "draft", "prompt"),
    [
        (assets.smol_gguf, None, CODE * 2),
        (hybrid_with_head, None, list(range(1000, 1100))),
        (hybrid_with_head, hybrid_head, list(range(1000, 1100))),
    ],
    ids=["n-grams", "own head", "head file"],
)
def test_it_drafts_when_asked_to_and_then_refuses_logprobs(model, draft, prompt):
    keys, options = ({"draft": str(draft())}, {}) if draft else ({}, {"speculate": True})
    body = {
        "prompt": prompt[:-120] if len(prompt) > 120 else prompt,
        "temperature": 0,
        "max_tokens": 30,
    }
    with serve(model(), options, **keys) as gateway:
        gateway.http.post("/v1/completions", json=body).raise_for_status()
        assert gateway.metric("draft_tokens_total", outcome="accepted") > 5
        assert "speculate = false" in error_of(gateway.chat(logprobs=True), 400, "invalid_request")


def test_two_young_conversations_of_a_hybrid_both_outlast_swaps():
    agents = [conversation(2, f"{name}: " + "Be thorough. " * 20) for name in ("Ann", "Bo")]
    with serve(tiny_hybrid()) as gateway:
        first, second = (
            [(run(gateway, t, **SHORT), unload(gateway))[0] for t in ts]
            for ts in zip(*agents, strict=True)
        )
    assert max(a.prompt - b.cached for a, b in zip(first, second, strict=True)) <= 32


def test_a_refused_prompt_displaces_nothing(folder):
    prompt = list(range(1000, 1200))
    with serve(assets.smol_gguf(), {"parallel": 1}, context=512) as gateway:
        run(gateway, prompt, max_tokens=1)
        refused = gateway.http.post("/v1/completions", json={"prompt": [7] * 600})
        error_of(refused, 400, "context_length_exceeded")
        assert not folder.exists()
    assert [files.read_index(file)[0] for file in folder.iterdir()] == [prompt]
