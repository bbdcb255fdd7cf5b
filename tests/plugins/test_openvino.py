"""The real engine, on SmolLM2 as `make serve` converts it."""

import os
import sys

import pytest

from infermux.sdk import cache_dir
from infermux.testing import run_gateway
from infermux.testing.conformance import STORY, EngineConformance
from tests import assets
from tests.in_process import InProcessEngine
from tests.support import QUESTION, error_of, text_of, write_gguf


@pytest.mark.downloads
class TestOpenVinoGguf(InProcessEngine, EngineConformance):
    @classmethod
    def variant(cls):
        return {"engine": "openvino", "source": assets.SMOL, "context": 1024}

    def test_unseeded_replies_differ(self, gateway):
        replies = {text_of(gateway.chat(STORY, temperature=2, max_tokens=6)) for _ in range(3)}
        assert len(replies) > 1


@pytest.mark.downloads
def test_the_gguf_is_converted_once(monkeypatch):
    with run_gateway({"models": {"m": TestOpenVinoGguf.variant()}}) as gateway:
        gateway.chat(QUESTION, max_tokens=1).raise_for_status()
        assert list(cache_dir("openvino").glob("v1/*/*/openvino_model.bin"))
        monkeypatch.setattr("infermux_plugins.openvino.graph._convert", pytest.fail)
        gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"architecture": "gemma4"}, "its architecture is 'gemma4'"),
        ({"llama.rope.scaling.type": "linear"}, "rope scaling"),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"tokenizer.ggml.model": "llama"}, "tokenizer"),
    ],
)
def test_ggufs_that_it_would_misread_are_refused(tmp_path, fields, reason):
    source = str(write_gguf(tmp_path / "m.gguf", **fields))
    with run_gateway({"models": {"m": {"engine": "openvino", "source": source}}}) as gateway:
        message = error_of(gateway.chat(), 400, "invalid_model")
    assert reason in message
    assert "llamacpp" in message


def test_telemetry_is_off_before_openvino_can_be_imported():
    code = "import os, infermux_plugins.openvino; print(os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    assert assets.run(sys.executable, "-c", code, env={"OPENVINO_TELEMETRY_OPTOUT": "0"}) == "1\n"


@pytest.mark.slow
def test_loads_that_overlap_do_not_depend_on_each_other_to_find_the_tokenizers():
    code = "import os, infermux_plugins.openvino.loading; "
    code += "print(os.path.isfile(os.environ['OPENVINO_TOKENIZERS_PATH_GENAI']))"
    assert assets.run(sys.executable, "-c", code) == "True\n"


@pytest.mark.parametrize(
    ("env", "properties", "limits"),
    [
        ({}, {}, ("64", "16")),
        ({"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "9"}, {"CPU_RUNTIME_CACHE_CAPACITY": "7"}, ("7", "9")),
        ({"DNNL_PRIMITIVE_CACHE_CAPACITY": "9"}, {}, ("64", None)),
    ],
)
@pytest.mark.downloads
def test_a_cpu_keeps_few_kernels_unless_it_is_told_otherwise(monkeypatch, env, properties, limits):
    from infermux_plugins.openvino.loading import openvino

    def watched(core, graph, device, given):
        process_limit = os.getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY")
        seen.append((given["CPU_RUNTIME_CACHE_CAPACITY"], process_limit))
        return compile_model(core, graph, device, given)

    compile_model, seen = openvino.Core.compile_model, []
    monkeypatch.setattr(openvino.Core, "compile_model", watched)
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    variant = TestOpenVinoGguf.variant() | {"devices": "cpu", "options": {"properties": properties}}
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))
    assert seen == [limits]
