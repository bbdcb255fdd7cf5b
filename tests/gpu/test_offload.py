"""The real llama.cpp loads what infermux has planned, and logs where the bytes went."""

import subprocess
import sys

import pytest

from tests import assets
from tests.assets import shapes
from tests.gpu.support import MIB, compare, logged, spare_for_logits
from tests.support import config_file, instances, serving

# The gateway keeps only llama.cpp's errors.
VERBOSE = """
import os
from infermux.cli import main
from infermux_plugins.llamacpp.library import lib
log = lib.llama_log_callback(lambda level, text, _: os.write(2, text))
lib.llama_log_set(log, None)
main()
"""
# The model, each card's budget in MiB, and what the plan must be.
CASES = {
    "whole": ("smol", [1024], None),
    "cards": ("mixture", [1100, 1100], "cards"),
    "layers": ("smol", [620], "cpu_layers"),
    "experts": ("mixture", [1000], "cpu_experts"),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Lavapipe takes no tensor of over 128 MiB, so the mixture is a smaller Qwen3-30B-A3B."""
    path, smol = tmp_path_factory.mktemp("gpu") / "mixture.gguf", assets.smol_gguf()
    shapes.qwen3_30b_a3b(path, layers=16, experts=16, words=49152, vocabulary=smol)
    return {"smol": smol, "mixture": path}


@pytest.mark.parametrize("engine", ["llama-server", "llamacpp"])
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_takes_what_was_planned(sources, cards, tmp_path, engine, case):
    model, budgets, expected = CASES[case]
    ids, log = cards(len(budgets)), tmp_path / "log"
    variant = {"engine": engine, "source": str(sources[model]), "devices": ids, "context": 8192}
    start = {}
    if engine == "llama-server":
        # Mapped, the weights in RAM would be logged as all of the file that lies between them.
        variant["options"] = {"args": ["--load-mode", "none", "--log-file", str(log), "-lv", "4"]}
    else:
        variant["options"] = {"mmap": False}
        start = {"command": [sys.executable, "-c", VERBOSE]}
    limits = {name: {"memory": size * MIB} for name, size in zip(ids, budgets, strict=True)}
    config = config_file(tmp_path, {"m": variant}, devices=limits)
    with log.open("a") as errors:
        start["stderr"] = errors if engine == "llamacpp" else subprocess.DEVNULL
        with serving("--config", config, **start) as (gateway, _):
            plan = gateway.http.post("/admin/explain", json={"model": "m"}).json()
            body = {"prompt": "1, 2, 3, 4,", "max_tokens": 2, "temperature": 0}
            reply = gateway.http.post("/v1/completions", json=body).raise_for_status().json()
            instance = instances(gateway)["m"]
    assert reply["usage"]["completion_tokens"] >= 1
    assert model != "smol" or reply["choices"][0]["text"] == " 5"
    split = plan["split"]
    assert (instance["devices"], instance["split"]) == (ids, split)
    moved = [key for key in ("cpu_layers", "cpu_experts") if split and split[key]]
    assert (moved or (split and ["cards"])) == (expected and [expected])
    compare(
        plan,
        sources[model],
        logged(log.read_text()),
        server_bytes=60 * MIB * (engine != "llamacpp"),
        spare_bytes=spare_for_logits(sources[model]) * (engine != "llamacpp"),
    )
