"""Speculative decoding gives what a plain run gives."""

import itertools
import shutil

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.assets.hybrids import gemma_head, hybrid_head, hybrid_with_head, tiny_hybrid
from tests.engines.comparing import CODE, EXACT, PLAIN, cold, run, serve, smol_f32
from tests.engines.exact import EXACT_OPENVINO
from tests.engines.test_llamacpp import mamba
from tests.engines.test_multimodal import llama_server
from tests.support import error_of, text_of

pytestmark = pytest.mark.usefixtures("folder")
# A model picks between these two at random, so half of all drafts are right.
COIN = {"logit_bias": {"5000": 100, "6000": 100}, "temperature": 4, "seed": 1, "min_p": 0.001}


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Steps all take as long, and drafts no time, so nothing depends on the machine's speed."""
    package = "infermux.runtime.batching"
    monkeypatch.setattr(f"{package}.batcher.perf_counter", itertools.count().__next__)
    monkeypatch.setattr(f"{package}.drafting.perf_counter", float)


def drafts(gateway):
    return [gateway.metric("draft_tokens_total", outcome=o) for o in ("accepted", "rejected")]


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.8, "seed": 1, "frequency_penalty": 0.1}])
def test_speculation_changes_no_token(fields):
    prompt, fields = CODE, fields | {"max_tokens": 80}
    with serve(smol_f32()) as gateway:
        assert [run(gateway, prompt, **fields)[:2]] == cold(smol_f32(), prompt, **fields)
        assert gateway.metric("draft_tokens_total", outcome="accepted") > 20
        assert gateway.metric("draft_tokens_total", outcome="rejected") > 0


@pytest.mark.parametrize("model", [assets.tiny_gemma_gguf, tiny_hybrid, mamba])
def test_drafts_are_taken_back_from_a_sliding_window_and_a_recurrent_state(model):
    prompt, fields = list(range(1000, 1100)), COIN | {"max_tokens": 300}
    with serve(model()) as gateway:
        assert [run(gateway, prompt, **fields)[:2]] == cold(model(), prompt, **fields)
        assert min(drafts(gateway)) > 5


def test_a_rollback_leaves_the_other_conversations_alone():
    prompts, fields = (
        [list(range(at, at + 160)) for at in (1000, 2000, 3000)],
        COIN | {"max_tokens": 60},
    )
    later = [[*prompt, 7] for prompt in prompts]
    with serve(tiny_hybrid(), slots=3) as gateway:
        for prompt in prompts[:2]:
            run(gateway, prompt, max_tokens=1)
        run(gateway, prompts[2], **fields)
        warm = [run(gateway, prompt, **fields) for prompt in later]
    assert [reply.cached for reply in warm] == [160, 160, 144]
    assert [reply[:2] for reply in warm] == cold(tiny_hybrid(), *later, **fields)


@pytest.mark.parametrize(
    ("model", "draft"),
    [
        (hybrid_with_head, None),
        (hybrid_with_head, hybrid_head),
        (hybrid_with_head, hybrid_with_head),
        (hybrid_with_head, "copy"),
    ],
)
def test_a_hybrid_takes_drafts_from_an_mtp_head_or_another_hybrid(model, draft, tmp_path):
    """The second prompt is longer than a head's cache, and the third goes back on it."""
    path = shutil.copy(model(), tmp_path / "copy.gguf") if draft == "copy" else draft and draft()
    prompts = [list(range(1000, 1000 + size)) for size in (100, 2600, 2500)]
    fields, keys = {"max_tokens": 60, "temperature": 0.7, "seed": 1}, {"context": 4096}
    options = EXACT | {"batch": 512}
    with serve(
        model(), options=options, **keys, **({"draft": str(path)} if path else {})
    ) as gateway:
        warm, counts = [], [0]
        for prompt in prompts:
            warm.append(run(gateway, prompt, **fields)[:2])
            counts.append(drafts(gateway)[0])
        assert drafts(gateway)[1] > 0
    assert all(after > before + 3 for before, after in itertools.pairwise(counts)), counts
    assert warm == cold(model(), *prompts, **keys, **fields)


def test_gemma_takes_drafts_from_a_head_that_reads_its_cache():
    source, prompts = assets.tiny_gemma_gguf(), [list(range(at, at + 100)) for at in (1000, 2000)]
    with serve(source, draft=str(gemma_head())) as gateway:
        warm = [run(gateway, prompt, max_tokens=80)[:2] for prompt in prompts]
        assert drafts(gateway)[1] > 5
    assert warm == cold(source, *prompts, max_tokens=80)


@pytest.mark.parametrize(
    ("draft", "reason"), [(gemma_head, "made for another model"), (tiny_hybrid, "no MTP head")]
)
def test_a_head_that_does_not_fit_is_refused(draft, reason):
    with serve(tiny_hybrid(), draft=str(draft())) as gateway:
        assert reason in error_of(gateway.chat(), 400, "invalid_model")


def test_openvino_drafts_too():
    keys, fields = {"engine": "openvino", "context": 1024}, {"max_tokens": 60}
    with serve(assets.smol_ir(), options=EXACT_OPENVINO, **keys) as gateway:
        text = run(gateway, CODE + "def scale_20", **fields).text
        assert drafts(gateway)[0] > 20
    rest = "".join(f"def scale_{n}(value):\n    return value * {n}\n\n" for n in range(20, 25))
    assert rest.startswith("def scale_20" + text)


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


def test_a_busy_batch_drafts_too():
    body = {"prompt": CODE, "temperature": 0, "max_tokens": 40, "n": 4}
    with serve(assets.smol_gguf()) as gateway:
        choices = gateway.http.post("/v1/completions", json=body).json()["choices"]
        assert gateway.metric("draft_tokens_total", outcome="accepted") > 16
    assert len({choice["text"][:60] for choice in choices}) == 1


def test_a_short_prefill_at_depth_is_padded_to_a_tile_and_gives_the_same_logits(monkeypatch):
    from infermux_plugins.llamacpp import native

    def padding_for(*arguments):
        paddings.append(real_padding_for(*arguments))
        return paddings[-1]

    paddings, real_padding_for = [], native.padding_for
    monkeypatch.setattr(native, "padding_for", padding_for)
    prompt = list(range(1000, 1600))
    with serve(smol_f32(), options={"kv_type": "f32", "speculate": False}) as gateway:
        run(gateway, prompt[:540], max_tokens=1)
        warm = run(gateway, prompt, max_tokens=4)
    assert paddings[-4:] == [4, 0, 0, 0]
    assert [warm[:2]] == cold(smol_f32(), prompt, max_tokens=4)


def test_the_tokens_that_a_schema_forces_are_drafted():
    name = "the_quick_brown_fox_jumps_over_the_lazy_dog"
    schema = {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    fields = {"response_format": wanted, "temperature": 0, "max_tokens": 24}
    with serve(smol_f32()) as gateway:
        drafted = text_of(gateway.chat(**fields))
        assert drafts(gateway)[0] >= 12
    with serve(smol_f32(), options=PLAIN) as gateway:
        assert text_of(gateway.chat(**fields)) == drafted


@pytest.mark.parametrize(("model", "is_used"), [(assets.tiny_gemma_gguf, True), (smol_f32, False)])
def test_a_head_beside_a_model_is_used_if_it_suits(model, is_used, tmp_path, monkeypatch):
    # The tiny model is little larger than its head.
    monkeypatch.setattr("infermux.weights.formats.gguf_files._MAX_HEAD_SIZE_RATIO", 1)
    (source := tmp_path / "m-F32.gguf").symlink_to(model())
    (tmp_path / "mtp-m.gguf").symlink_to(gemma_head())
    prompt = list(range(1000, 1100))
    with serve(source) as gateway:
        warm = run(gateway, prompt, max_tokens=80 if is_used else 4)[:2]
        assert (sum(drafts(gateway)) > 5) == is_used
    assert [warm] == cold(model(), prompt, max_tokens=80 if is_used else 4)
