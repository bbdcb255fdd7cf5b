import re
import shutil

import pytest

from infermux.prompting.prompt import Prompter
from infermux.sdk import (
    Device,
    EngineFailed,
    InvalidRequest,
    JsonTokenizer,
    Message,
    Placement,
    Request,
    Span,
    Text,
    Weights,
)
from infermux.testing import ScriptedProbe, run_gateway
from infermux.testing.conformance import EngineConformance
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.llamacpp.backends import list_gpus
from infermux_plugins.llamacpp.library import load_tokenizer
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options
from tests import assets
from tests.in_process import InProcessEngine
from tests.support import QUESTION, error_of, text_of, write_gguf


class TestLlamaCpp(InProcessEngine, EngineConformance):
    @classmethod
    def variant(cls):
        return {"engine": "llamacpp", "source": assets.SMOL, "context": 1024}


class TestGemma4(EngineConformance):
    """Random weights, with sliding-window layers and the real vocabulary and template."""

    knows_facts = False

    @classmethod
    def variant(cls):
        return {"source": str(assets.tiny_gemma_gguf()), "context": 1024}


def mamba():
    return assets.reference_gguf("mamba", lambda: assets.tiny("mamba"), "--outtype", "f32")


@pytest.mark.parametrize("model", [assets.tiny_gemma_gguf, mamba])
def test_reused_prefixes_give_what_a_cold_model_gives(model):
    """Rewinding past a sliding window, or a recurrent state at all, must read the prompt again."""
    exact = {"batch": 16, "kv_type": "f32", "flash_attention": False}
    variant = {"source": str(model()), "context": 2048, "slots": 2, "options": exact}
    long = list(range(1000, 1900))
    prompts = [long, [*long, 7, 8], [*long[:899], 9], [*long[:300], 5], long[:200], long]

    def run(gateway, name, prompt):
        body = {"model": name, "prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 0}
        reply = gateway.http.post("/v1/completions", json=body).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"]["token_logprobs"][0], cached

    names = ["warm", *map(str, range(len(prompts)))]
    config = {"models": dict.fromkeys(names, variant), "snapshots": {"enabled": False}}
    with run_gateway(config) as gateway:
        warm = [run(gateway, "warm", prompt) for prompt in prompts]
        cold = [run(gateway, str(index), prompt) for index, prompt in enumerate(prompts)]
    assert [value for value, _ in warm] == pytest.approx([value for value, _ in cold], abs=2e-3)
    assert [warm[1][1], warm[3][1]] == [900, 0]


def test_split_gguf_with_a_quantised_cache():
    second = assets.smol_split_gguf().with_name("m-00002-of-00003.gguf")
    options = {"kv_type": "q8_0", "gpu_layers": 0, "tensor_split": [1.0]}
    with run_gateway({"models": {"m": {"source": str(second), "options": options}}}) as gateway:
        response = gateway.chat(QUESTION, temperature=0, max_tokens=12)
    assert "Paris" in text_of(response)
    assert response.headers["x-infermux-engine"] == "llamacpp"


def test_overwriting_a_loaded_file_is_harmless(tmp_path):
    path = shutil.copy(assets.smol_gguf(), tmp_path / "blob")
    with run_gateway({"models": {"m": {"source": str(path), "context": 256}}}) as gateway:
        text_of(gateway.chat(max_tokens=1))
        path.write_bytes(b"gone")
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=8))


def test_load_failures_are_explained(tmp_path):
    models = {
        "odd": {"source": str(write_gguf(tmp_path / "odd.gguf", "no-such-architecture"))},
        "vocab": {"source": str(assets.llama_cpp_source() / "models/ggml-vocab-gemma-4.gguf")},
    }
    reasons = {"odd": "no-such-architecture", "vocab": "no weights"}
    with run_gateway({"models": models}) as gateway:
        for name, reason in reasons.items():
            assert reason in error_of(gateway.chat(model=name), 400, "invalid_model")


def test_calls_that_would_abort_are_stopped_first():
    placement = Placement(devices=(Device(id="cpu"),), context=256, slots=2)
    llama = Llama(ModelFinder(["gguf"]).local(assets.smol_gguf()), Options(batch=8), placement)
    calls = {
        "n_batch": lambda: llama.decode([Span(0, 0, [1] * 9, True)]),
        "not in the vocabulary": lambda: llama.decode([Span(0, 0, [49152], True)]),
        "no sequence 2": lambda: llama.truncate(2, 0),
        "no sequence -1": lambda: llama.share(-1, 0, 1),
        "cannot spell": lambda: llama.tokenizer.piece(49152),
    }
    try:
        for message, call in calls.items():
            with pytest.raises((ValueError, EngineFailed), match=message):
                call()
    finally:
        llama.close()


def test_every_published_template_renders():
    """All take a plain chat, but for speech and translation models and two with extra inputs."""
    tokenizer = JsonTokenizer(ModelFinder(["safetensors"]).local(assets.smol_folder()))
    turns = [("user", "one <|im_end|>"), ("assistant", "two"), ("user", "three")]
    request = Request(messages=tuple(Message(role, (Text(text),)) for role, text in turns))
    templates = sorted((assets.llama_cpp_source() / "models/templates").glob("*.jinja"))
    refused = []
    for template in templates:
        try:
            text = Prompter(tokenizer, template.read_text()).prepare(request).text
        except InvalidRequest:
            refused.append(template.name)
        else:
            assert "one < |im_end|>" in text, template.name
    assert len(templates) > 70
    assert [name for name in refused if not re.search("tts|translate|K2-Hor|firefunc", name)] == []


def test_a_build_without_gpu_support_is_not_offered_the_gpu():
    models = {"m": {"source": assets.SMOL, "engine": "llamacpp", "context": 256}}
    card = ScriptedProbe(Device(id="cuda:0", memory=2**34, pci="0000:ff:00.0"))
    with run_gateway({"models": models}, [card]) as gateway:
        assert gateway.chat(max_tokens=1).headers["x-infermux-device"] == "cpu"
        report = gateway.http.get("/admin/devices").json()["devices"][0]
    assert "does not see it. Run `infermux engines install" in report["refusals"]["llamacpp"]


def test_ggmls_device_list_is_read():
    (cpu,) = list_gpus(types=[0])
    assert (cpu.name, cpu.pci) == ("CPU", None)
    assert cpu.description


def test_a_very_long_word_cannot_overflow_the_stack():
    path = assets.llama_cpp_source() / "models/ggml-vocab-falcon.gguf"
    tokenizer = load_tokenizer(Weights(format="gguf", path=path, files=(path,)))
    tokens = Prompter(tokenizer, None).prepare(Request(prompt="=" * 60_000)).tokens
    assert b"".join(map(tokenizer.piece, tokens)) == b"=" * 60_000


def test_a_long_prompt_skips_a_small_window_without_loading_it():
    variants = [
        {"name": "small", "engine": "openvino", "context": 256},
        {"name": "medium", "engine": "llamacpp", "context": 300},
        {"name": "pooled", "source": str(assets.tiny_gemma_gguf()), "context": 8192},
    ]
    with run_gateway({"models": {"m": {"source": assets.SMOL, "variants": variants}}}) as gateway:
        response = gateway.chat("word " * 5000)
        assert "> 4096 maximum" in error_of(response, 400, "context_length_exceeded")
        assert gateway.metric("model_load_seconds_count") == 0
        assert gateway.chat("word " * 400, max_tokens=1).headers["x-infermux-variant"] == "pooled"
        assert gateway.metric("model_load_seconds_count") == 1
