"""`infermux search`, against a stand-in for the hub's API."""

import json

import pytest

from infermux.cli.search import Room, choose
from infermux.sdk import Device
from infermux.system.files import resize_sparsely
from infermux.testing import ScriptedProbe, run_gateway
from tests.support import config_file, infermux, write_gguf

GIB = 2**30
# A mixture of experts of 30 billion weights.
SIZES = {
    "Q2_K": 11.3e9,
    "Q3_K_M": 14.7e9,
    "Q4_K_M": 18.6e9,
    "Q5_K_M": 21.7e9,
    "Q8_0": 32.5e9,
    "BF16": 61e9,
}


@pytest.mark.parametrize(
    ("gibibytes", "chosen"),
    [
        ((72, 96, 0), ("Q8_0", "on the GPU")),
        ((21.6, 48, 0), ("Q4_K_M", "on the GPU")),
        ((14.4, 24, 0), ("Q4_K_M", "partly in RAM")),
        ((0, 48, 0), ("Q4_K_M", "in RAM")),
        ((0, 14, 0), ("Q2_K", "in RAM")),
        ((0, 6, 24), ("Q4_K_M", "with borrowed devices")),
        ((0, 6, 0), ("Q2_K", "no")),
    ],
)
def test_the_quantization_that_suits_a_machine(gibibytes, chosen):
    assert choose(SIZES, Room(*(size * GIB for size in gibibytes))) == chosen


@pytest.mark.slow
def test_search_lists_what_can_run_with_what_fits(hub):
    def model(name, downloads, task="text-generation", tags=(), weights=0, **more):
        found = {"id": name, "downloads": downloads, "pipeline_tag": task, "tags": tags, **more}
        if weights:
            found["safetensors"] = {"parameters": {"BF16": weights}, "total": weights}
        hub.index.append(found)

    files = {"big-Q8_0.gguf": 30, "mmproj-F16.gguf": 1, "mtp-big-Q4_0.gguf": 9}
    files |= {f"Q4_K_M/big-Q4_K_M-0000{part}-of-00002.gguf": 8 for part in (1, 2)}
    for name, size in files.items():
        resize_sparsely(write_gguf(hub.root / "org/Owl-30B-GGUF" / name), size * GIB)
    model("org/Owl-30B-GGUF", 900, tags=["gguf"])
    model("org/Owl-3B", 950, weights=3 * 10**9, gated="manual")
    model("org/owl-embed", 5, "sentence-similarity", weights=10**8)
    model("org/Owl-3B-4bit", 999, tags=["mlx"], weights=10**9)
    model("org/owl-painter", 999, "text-to-image", tags=["gguf"])
    model("org/owl-deleted-GGUF", 999, tags=["gguf"])
    model("org/Lark", 999, weights=10**9)
    probe = ScriptedProbe(Device(id="cpu", memory=32 * GIB), Device(id="cuda:0", memory=16 * GIB))
    with run_gateway({}, [probe], installed=False) as gateway:
        command = "search", "owl", "--url", gateway.url
        rows = json.loads(infermux(*command, "--json", env=hub.env).stdout)["models"]
        table = infermux(*command, env=hub.env).stdout
    assert [(row["source"], row["use"], row["fits"]) for row in rows] == [
        ("org/Owl-3B:Q8_0", "chat", "on the GPU"),
        ("org/Owl-30B-GGUF:Q4_K_M", "chat", "partly in RAM"),
        ("org/owl-embed", "embed", "on the GPU"),
    ]
    assert rows[1]["size"] == 17 * GIB
    assert "converted from 5.6 GiB, needs HF_TOKEN" in table
    assert not hub.fetched


@pytest.mark.slow
def test_search_needs_no_gateway_and_says_when_the_hub_fails(hub, tmp_path):
    command = "search", "owl", "--config", config_file(tmp_path, {}, server={"port": 1})
    assert "lists no model" in infermux(*command, env=hub.env).stdout
    hub.status = 403
    done = infermux(*command, env=hub.env)
    assert (done.returncode, "The hub could not be asked" in done.stderr) == (1, True)
