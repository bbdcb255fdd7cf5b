"""OpenVINO on folders that Optimum Intel exported."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from infermux.testing import run_gateway
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.engines.exact import EXACT_LLAMACPP, EXACT_OPENVINO
from tests.support import QUESTION, error_of, text_of


class TestSmolIr(EngineConformance):
    @classmethod
    def variant(cls):
        options = {"properties": {"PERFORMANCE_HINT": "LATENCY"}}
        return {"source": str(assets.smol_ir()), "context": 1024, "options": options}


class TestPlainPipeline(EngineConformance):
    """The pipeline that an NPU gets, here on the CPU."""

    caches_prompts = False

    @classmethod
    def variant(cls):
        return {"source": str(assets.smol_ir()), "context": 1024, "options": {"pipeline": "plain"}}


class TestGemma4(EngineConformance):
    """The layout of the recommended model: a vision-language export, which takes only strings."""

    knows_facts = False

    @classmethod
    def variant(cls):
        return {"source": str(assets.tiny_gemma_ir()), "context": 1024}

    def test_response_format(self, gateway):
        """OpenVINO cannot force a character that Gemma has no token for, and spells as bytes."""

        def ask(text):
            wanted = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
            return gateway.chat(response_format=wanted, temperature=0, max_tokens=200)

        assert text_of(ask("北京")) == '"北京"'
        assert "cannot spell" in error_of(ask("北京🦙"), 400, "invalid_request")


@pytest.mark.parametrize("pipeline", ["batching", "plain"])
def test_gemma_4_says_the_same_in_both_engines(pipeline):
    options = EXACT_OPENVINO | {"pipeline": pipeline}
    models = {
        "ir": {"source": str(assets.tiny_gemma_ir()), "options": options},
        "gguf": {"source": str(assets.tiny_gemma_gguf()), "options": EXACT_LLAMACPP},
    }
    with run_gateway({"models": models}) as gateway:
        ir, gguf = (gateway.chat(model=n, temperature=0, max_tokens=4).json() for n in models)
    assert ir["choices"] == gguf["choices"]
    assert ir["usage"] == gguf["usage"]


def test_truncated_weights_are_refused(tmp_path):
    folder = shutil.copytree(assets.smol_ir(), tmp_path / "ir")
    with (folder / "openvino_model.bin").open("r+b") as file:
        file.truncate(10**6)
    with run_gateway({"models": {"m": {"source": str(folder)}}}) as gateway:
        assert "truncated" in error_of(gateway.chat(), 400, "invalid_model")


def test_unknown_property_is_explained():
    variant = {"source": str(assets.smol_ir()), "options": {"properties": {"NO_SUCH": 1}}}
    with run_gateway({"models": {"m": variant}}) as gateway:
        message = error_of(gateway.chat(), 400, "invalid_model")
    assert "NO_SUCH" in message
    assert ".cpp" not in message


def test_no_file_that_could_be_overwritten_is_mapped():
    with run_gateway({"models": {"m": {"source": str(assets.tiny_gemma_ir())}}}) as gateway:
        assert gateway.chat(max_tokens=1).status_code == 200
        assert str(assets.tiny_gemma_ir()) not in Path("/proc/self/maps").read_text()


def test_a_model_that_cannot_be_batched_gets_the_plain_pipeline(tmp_path):
    """As an older export has it, its attention is spelt out, which the batching pass cannot see."""
    import openvino
    import openvino.opset13 as ops

    shutil.copytree(assets.smol_ir(), tmp_path, dirs_exist_ok=True)
    model = openvino.Core().read_model(assets.smol_ir() / "openvino_model.xml")
    for node in model.get_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            query, key, value, mask = node.input_values()[:4]
            scores = ops.multiply(ops.matmul(query, key, False, True), np.float32(64**-0.5))
            weights = ops.softmax(ops.add(scores, mask), -1)
            node.output(0).replace(ops.matmul(weights, value, False, False).output(0))
    openvino.save_model(model, tmp_path / "openvino_model.xml", compress_to_fp16=False)
    models = {"m": {"source": str(tmp_path), "context": 256}}
    models["batched"] = models["m"] | {"options": {"pipeline": "batching"}}
    with run_gateway({"models": models}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, model="m", temperature=0, max_tokens=12))
        assert "could not load" in error_of(gateway.chat(model="batched"), 400, "invalid_model")
