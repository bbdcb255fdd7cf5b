"""One model's name, with SmolLM2 behind it on five engines."""

import json

from infermux.testing import run_gateway
from infermux.testing.conformance import GREEDY
from tests import assets
from tests.assets import formats
from tests.support import QUESTION, config_file, infermux, text_of


def variants():
    """The litert engine needs `formats.litert_runtime()` on `sys.path`."""
    return [
        {"engine": "llamacpp", "source": assets.SMOL},
        {"engine": "openvino", "source": assets.SMOL},
        {"engine": "litert", "source": str(formats.smol_litertlm())},
        {
            "engine": "executorch",
            "source": str(formats.smol_pte()),
            "python": str(formats.executorch_env() / "python"),
        },
        {
            "engine": "transformers",
            "source": assets.SMOL,
            "python": str(formats.transformers_env() / "python"),
            "options": {"dtype": "float32"},
        },
    ]


def test_the_first_engine_that_is_there_serves(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(formats.litert_runtime())
    listed, uninstalled = variants(), {"python": str(tmp_path / "nowhere/python")}
    for gone, expected in enumerate(listed):
        left = [variant | uninstalled for variant in listed[:gone]] + listed[gone:]
        with run_gateway({"models": {"smol": {"context": 1024, "variants": left}}}) as gateway:
            response = gateway.chat(QUESTION, model="smol", **GREEDY)
        assert "Paris" in text_of(response)
        assert response.headers["x-infermux-engine"] == expected["engine"]


def test_bench_compares_all_five(tmp_path):
    config = config_file(tmp_path, {"smol": {"context": 1024, "variants": variants()}})
    sizes = "--prompt-tokens", 64, "--output-tokens", 8, "--runs", 1
    env = {"PYTHONPATH": str(formats.litert_runtime())}
    done = infermux("bench", "smol", "--config", config, *sizes, "--json", env=env)
    trials = json.loads(done.stdout)["trials"]
    assert [(trial["engine"], trial["error"]) for trial in trials] == [
        (variant["engine"], None) for variant in variants()
    ]
    assert all(trial["decode_tokens_per_second"] > 0 for trial in trials)
