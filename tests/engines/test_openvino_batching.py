"""GenAI's batching pipeline, which a GPU, a vision model or a hybrid gets."""

from unittest.mock import Mock

import pytest

from infermux.testing.conformance import STORY, EngineConformance
from tests import assets
from tests.in_process import InProcessEngine
from tests.support import QUESTION, error_of, text_of


def as_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


class Throwing:
    """Drops the requests that join a pipeline, and then has it throw in a step.

    They cannot share that step, as OpenVINO would free what their samplers are still using.
    """

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __getattr__(self, name):
        return getattr(self.pipeline, name)

    def add_request(self, *_):
        return Mock(can_read=lambda: False)

    def generate(self, prompts, configs, streamer):
        import openvino_genai as genai

        self.pipeline.generate(prompts, configs, streamer)
        nonsense = genai.StructuredOutputConfig(json_schema='{"type": "nonsense"}')
        configs[0].structured_output_config = nonsense
        self.pipeline.generate(prompts, configs)


class TestGenAiBatching(InProcessEngine, EngineConformance):
    @classmethod
    def variant(cls):
        return {
            "engine": "openvino",
            "source": assets.SMOL,
            "context": 1024,
            "options": {"pipeline": "batching"},
        }

    @pytest.mark.parametrize(
        ("schema", "reason"),
        [
            # llguidance accepts all of these.
            ({"type": "string", "pattern": r"^\p{L}+$"}, "not supported"),
            ({"properties": {"a": {"type": "integer", "multipleOf": 7}}}, "ignores multipleOf"),
            ({"allOf": [{"type": "integer"}, {"minimum": 5}]}, "ignores allOf"),
            ({"type": "string", "pattern": "^a+$", "maxLength": 3}, "ignores maxLength"),
            ({"type": "array", "minItems": 500_000}, "minItems above"),
            ({"type": "string", "pattern": "^a{1,90000}$"}, "repeats"),
            ({"type": "string", "pattern": "^((a{1,99}){1,99}){1,99}$"}, "repeats"),
        ],
    )
    def test_a_schema_it_cannot_follow_spares_the_batch(self, gateway, schema, reason):
        wanted = as_format(schema)
        with gateway.stream(STORY, temperature=0, max_tokens=48) as neighbour:
            next(neighbour)
            refused = gateway.chat(response_format=wanted, stream=True)
            assert reason in error_of(refused, 400, "invalid_request")
            assert list(neighbour)[-1]["choices"][0]["finish_reason"] == "length"

    def test_a_huge_ceiling_is_not_compiled(self, gateway):
        from infermux_plugins.openvino.schemas import for_xgrammar

        schema = {
            "type": "array",
            "maxItems": 10**6,
            "items": {"type": "string", "maxLength": 10**6},
        }
        assert "max" not in for_xgrammar(schema)
        reply = gateway.chat(response_format=as_format(schema), temperature=0, max_tokens=4)
        assert text_of(reply).strip().startswith("[")

    def test_only_a_strict_schema_is_refused(self, gateway):
        wanted = as_format({"type": "string", "pattern": "^a{2}$", "maxLength": 3}, strict=False)
        reply = gateway.chat(response_format=wanted, temperature=0, max_tokens=12)
        assert text_of(reply).strip() == '"aa"'

    def test_recovers_from_a_step_that_throws(self, gateway, monkeypatch):
        from infermux_plugins.openvino.batching import BatchingBackend

        spell = BatchingBackend._run_batch

        def throw_once(backend, stepper):
            monkeypatch.undo()
            backend._pipeline = throwing = Throwing(backend._pipeline)
            try:
                return spell(backend, stepper)
            finally:
                backend._pipeline = throwing.pipeline

        monkeypatch.setattr(BatchingBackend, "_run_batch", throw_once)
        assert "nonsense" in error_of(gateway.chat(), 502, "engine_failed")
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
