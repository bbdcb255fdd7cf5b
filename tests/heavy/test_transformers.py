"""The real Transformers, in an environment of its own."""

import ipaddress
import json
import shutil
import sys

import psutil
import pytest

from infermux.testing import run_gateway, wait_until
from infermux.testing.conformance import GREEDY, STORY, EngineConformance
from tests import assets
from tests.assets import formats
from tests.plugins.support import Multilingual, ask, cached_tokens, second_turn
from tests.support import QUESTION, alive, audio_part, error_of, image_part, text_of


def variant(source, python=formats.transformers_env, **options):
    return {
        "engine": "transformers",
        "source": str(source),
        "python": str(python() / "python"),
        "context": 1024,
        "options": options,
    }


def logprobs(response):
    assert response.status_code == 200, response.text
    return [token["logprob"] for token in response.json()["choices"][0]["logprobs"]["content"]]


class TestSmol(EngineConformance, Multilingual):
    @classmethod
    def variant(cls):
        return variant(assets.SMOL, dtype="float32", batch=128)

    def test_a_second_turn_finds_the_first_cached(self, gateway):
        first, second = second_turn(gateway)
        assert cached_tokens(second) >= first["usage"]["total_tokens"] - 1


def test_smolvlm_tells_colours_apart():
    question = "What colour is this image?"
    model = variant(formats.smolvlm_in_one_tile(), dtype="float32")
    with run_gateway({"models": {"m": model}}) as gateway:
        for colour in ("red", "blue"):
            assert colour in text_of(ask(gateway, image_part(colour), question)).lower()
        again = ask(gateway, image_part("blue"), question)
        assert "blue" in text_of(again).lower()
        assert cached_tokens(again.json()) > 64
        error_of(ask(gateway, audio_part(), question), 400, "unsupported_modality")


class TestTinyGemma:
    """Its weights are random, so what it heard shows only in its logprobs."""

    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls):
        # In the newer release, its processor needs torchvision.
        model = variant(assets.tiny_gemma(), assets.export_env, batch=32) | {"context": 2048}
        del model["engine"]
        with run_gateway({"models": {"m": model}}) as gateway:
            yield gateway

    def heard(self, gateway, *parts):
        return logprobs(ask(gateway, *parts, logprobs=True, max_tokens=3))

    @pytest.mark.parametrize(
        "parts", [(audio_part(440), audio_part(3000)), (image_part("red"), image_part("blue"))]
    )
    def test_media_reaches_the_model(self, gateway, parts):
        one, other, again = (self.heard(gateway, parts[n], "What is it?") for n in (0, 1, 0))
        assert one == pytest.approx(again, abs=1e-3)
        assert one != pytest.approx(other, abs=1e-3)

    def test_the_order_of_several_matters(self, gateway):
        low, high, image = audio_part(440), audio_part(3000, 2), image_part(size=(4000, 2))
        one = self.heard(gateway, low, "and", image, high, "Which?")
        assert one != pytest.approx(
            self.heard(gateway, high, "and", image, low, "Which?"), abs=1e-3
        )

    def test_a_long_sound_is_not_cut_short(self, gateway):
        sizes = [
            ask(gateway, audio_part(seconds=seconds), "Well?", max_tokens=1).json()["usage"]
            for seconds in (30.001, 40)
        ]
        assert sizes[1]["prompt_tokens"] - sizes[0]["prompt_tokens"] == pytest.approx(250, abs=5)

    def test_a_cache_that_has_slid_is_not_rewound(self, gateway):
        text = "Count these words. " * 40
        first = self.heard(gateway, text)
        response = ask(gateway, text, logprobs=True, max_tokens=3)
        assert cached_tokens(response.json()) == 0
        assert logprobs(response) == pytest.approx(first, abs=1e-3)


def test_chunks_and_a_kept_cache_give_the_librarys_own_logits():
    script = assets.HERE / "compare_logits.py"
    printed = assets.run(assets.export_env() / "python", script, assets.tiny_gemma(), *sys.path)
    found = json.loads(printed.splitlines()[-1])
    assert found == {
        "gemma4": {"error": pytest.approx(0, abs=1e-3), "resumed": True},
        "lfm2": {"error": pytest.approx(0, abs=1e-3), "resumed": False},
        "mamba": {"error": pytest.approx(0, abs=1e-3), "resumed": False},
    }


def test_optimum_exports_and_answers():
    model = variant(assets.SMOL, assets.export_env, backend="openvino")
    with run_gateway({"models": {"m": model}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, **GREEDY))
        assert "Rome" in text_of(gateway.chat(QUESTION.replace("France", "Italy"), **GREEDY))
        libraries = {
            part.path for child in psutil.Process().children(True) for part in child.memory_maps()
        }
        assert any("openvino_intel_cpu_plugin" in path for path in libraries)


def test_optimum_reads_an_export_that_sees():
    model = variant(assets.tiny_gemma_ir(), assets.export_env)
    with run_gateway({"models": {"m": model}}) as gateway:
        red, blue, again = (
            logprobs(ask(gateway, image_part(colour), "Well?", logprobs=True, max_tokens=3))
            for colour in ("red", "blue", "red")
        )
        assert red == pytest.approx(again, abs=1e-3)
        assert red != pytest.approx(blue, abs=1e-3)
        assert text_of(ask(gateway, "And with none?"))
        error_of(ask(gateway, audio_part(), "Well?"), 400, "unsupported_modality")


def test_two_processes_say_what_one_does():
    models = {
        "whole": variant(assets.SMOL, dtype="float32"),
        "halves": variant(formats.smol_with_even_heads(), dtype="float32", tensor_parallel=2),
    }
    with run_gateway({"models": models}) as gateway:
        whole, halves = (gateway.chat(QUESTION, model=m, logprobs=True, **GREEDY) for m in models)
        assert "Paris" in text_of(halves)
        assert logprobs(halves) == pytest.approx(logprobs(whole), abs=1e-2)
        with gateway.stream(STORY, model="halves", temperature=0) as stream:
            next(stream), next(stream)
        assert text_of(gateway.chat(QUESTION, model="halves", **GREEDY)) == text_of(halves)

        ours = psutil.Process().children(recursive=True)
        ranks = [child for child in ours if "RANK" in child.environ()]
        assert len(ranks) == 2
        listening = [c for p in ours for c in p.net_connections() if c.status == "LISTEN"]
        assert all(ipaddress.ip_address(c.laddr.ip).is_loopback for c in listening)
        # Both are replaced.
        ranks[1].kill()
        assert text_of(gateway.chat(QUESTION, model="halves", **GREEDY)) == text_of(halves)
        wait_until(lambda: not alive(ranks[0].pid))


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path):
    folder, trace = shutil.copytree(assets.smol_folder(), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(trace)!r}, 'w').close()\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    trusted = variant(folder, trust_remote_code=True, dtype="float32")
    models = {"wary": variant(folder), "trusting": trusted | {"env": {"HF_HOME": str(tmp_path)}}}
    with run_gateway({"models": models}) as gateway:
        assert "trust_remote_code" in error_of(gateway.chat(model="wary"), 400, "invalid_model")
        assert not trace.exists()
        assert "Paris" in text_of(gateway.chat(QUESTION, model="trusting", **GREEDY))
        assert trace.exists()


def test_missing_tensors_are_not_made_up(tmp_path):
    for file in assets.smol_folder().iterdir():
        (tmp_path / file.name).symlink_to(file)
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 31}
    (tmp_path / "config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with run_gateway({"models": {"m": variant(tmp_path)}}) as gateway:
        assert "layers.30" in error_of(gateway.chat(), 400, "invalid_model")
