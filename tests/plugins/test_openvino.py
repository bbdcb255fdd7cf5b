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


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.mark.downloads
class TestOpenVinoGguf(InProcessEngine, EngineConformance):
    @classmethod
    def variant(cls):
        return {"engine": "openvino", "source": assets.SMOL, "context": 1024}

    @pytest.mark.parametrize(
        ("schema", "reason"),
        [
            # llguidance accepts all of these.
            ({"type": "string", "pattern": r"^\p{L}+$"}, "not supported"),
            ({"properties": {"a": {"type": "integer", "multipleOf": 7}}}, "ignores multipleOf"),
            ({"allOf": [{"type": "integer"}, {"minimum": 5}]}, "ignores allOf"),
            ({"type": "string", "pattern": "^a+$", "maxLength": 3}, "ignores maxLength"),
        ],
    )
    def test_a_schema_it_cannot_follow_spares_the_batch(self, gateway, schema, reason):
        wanted = as_format(schema)
        with gateway.stream(STORY, temperature=0, max_tokens=48) as neighbour:
            next(neighbour)
            refused = gateway.chat(response_format=wanted, stream=True)
            assert reason in error_of(refused, 400, "invalid_request")
            assert list(neighbour)[-1]["choices"][0]["finish_reason"] == "length"

    def test_recovers_from_a_step_that_throws(self, gateway, monkeypatch):
        from infermux_plugins.openvino.schemas import SchemaChecker

        monkeypatch.setattr(SchemaChecker, "check", lambda *_: None)
        wanted = as_format({"type": "nonsense"})
        assert "nonsense" in error_of(gateway.chat(response_format=wanted), 502, "engine_failed")
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))

    def test_a_reply_that_breaks_its_schema_is_an_error(self, gateway, monkeypatch):
        monkeypatch.setattr("infermux_plugins.openvino.schemas._ignored_keyword", lambda _: None)
        schema = {"type": "integer", "minimum": 1, "maximum": 9999, "multipleOf": 9973}
        response = gateway.chat(response_format=as_format(schema), temperature=0, max_tokens=9)
        assert "could not hold" in error_of(response, 400, "invalid_request")

    def test_a_required_key_needs_no_property(self, gateway):
        schema = {"type": "object", "required": ["a"], "additionalProperties": {"const": 1}}
        with gateway.stream(response_format=as_format(schema), temperature=0, max_tokens=12) as s:
            text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in s)
        assert "".join(text.split()).startswith('{"a":1')

    def test_unseeded_replies_differ(self, gateway):
        replies = {text_of(gateway.chat(STORY, temperature=2, max_tokens=6)) for _ in range(3)}
        assert len(replies) > 1

    def test_compiled_model_is_cached(self, gateway):
        assert list(cache_dir("openvino").glob("*.blob"))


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
    from infermux_plugins.openvino.loading import genai

    def watched(path, scheduler, device, given):
        process_limit = os.getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY")
        seen.append((given["CPU_RUNTIME_CACHE_CAPACITY"], process_limit))
        return pipeline(path, scheduler, device, given)

    pipeline, seen = genai.ContinuousBatchingPipeline, []
    monkeypatch.setattr(genai, "ContinuousBatchingPipeline", watched)
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    variant = TestOpenVinoGguf.variant() | {"devices": "cpu", "options": {"properties": properties}}
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))
    assert seen == [limits]
