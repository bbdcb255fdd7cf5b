"""The ovms engine, against the stand-in in tests/servers/ovms.py, or a real `ovms` on PATH."""

import os
import shutil
import sys

import pytest

from infermux.testing import run_gateway
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.support import QUESTION, OfficialClient, error_of, openai_client, text_of


def ovms(folder, real=shutil.which("ovms")):  # noqa: B008
    variant = {"engine": "ovms", "source": str(folder)}
    if real:
        # Its builds with Python find their own modules by this.
        return variant | {"env": {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}}
    env = {"PYTHONPATH": str(assets.ROOT), "INFERMUX_HOME": os.environ["INFERMUX_HOME"]}
    return variant | {
        "env": env,
        "options": {"command": [sys.executable, "-m", "tests.servers.ovms"]},
    }


class TestOvmsStandInUnlessInstalled(OfficialClient, EngineConformance):
    # OVMS doesn't report cached tokens.
    caches_prompts = False

    @classmethod
    def variant(cls):
        return ovms(assets.smol_ir()) | {"context": 1024}

    @pytest.mark.parametrize(
        "fields", [{"top_p": 0}, {"min_p": 1}, {"top_k": 0, "seed": -5, "temperature": 0}]
    )
    def test_values_outside_its_ranges_are_translated(self, gateway, fields):
        reply = gateway.chat(QUESTION, max_tokens=12, repetition_penalty=1.0, **fields)
        assert "Paris" in text_of(reply)

    @pytest.mark.parametrize("fields", [{"stop": list("abcde")}, {"temperature": 3}])
    def test_what_it_cannot_do_is_explained(self, gateway, fields):
        assert "OVMS takes" in error_of(gateway.chat(**fields), 400, "invalid_request")


def test_embeddings_rerank_and_transcription_on_the_stand_in_unless_installed():
    folders = {"e": assets.minilm_ir(), "r": assets.reranker_ir(), "t": assets.whisper_ir()}
    documents = ["A box."] * 150 + ["Paris is the capital of France."]
    with (
        run_gateway({"models": {name: ovms(path) for name, path in folders.items()}}) as gateway,
        openai_client(gateway) as client,
    ):
        vectors = client.embeddings.create(model="e", input=["a", "b"], dimensions=64).data
        assert [len(vector.embedding) for vector in vectors] == [64, 64]
        body = {"model": "r", "query": QUESTION, "documents": documents, "top_n": 1}
        (best,) = gateway.http.post("/v1/rerank", json=body).json()["results"]
        assert best["index"] == 150
        file = assets.speech().read_bytes()
        assert (
            "moon"
            in client.audio.transcriptions.create(model="t", file=file, prompt="x").text.lower()
        )


def test_the_stand_in_is_replaced_when_its_gpu_is_exhausted_and_refuses_an_unknown_flag():
    good, bad = (ovms(assets.smol_ir(), real=None) for _ in range(2))
    bad["options"]["args"] = ["--cache_size", "0.5"]
    with run_gateway({"models": {"m": good, "bad": bad}}) as gateway:
        for text in ("exhaust the GPU", QUESTION):
            assert "CL_OUT_OF" in error_of(gateway.chat(text, model="m"), 502, "engine_failed")
        assert "Paris" in text_of(gateway.chat(QUESTION, model="m", temperature=0, max_tokens=12))
        assert "--cache_size" in error_of(gateway.chat(model="bad"), 502, "engine_failed")
