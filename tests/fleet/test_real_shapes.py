"""Models of published shapes, on made-up boxes. tests/gpu compares these sizes with llama.cpp's."""

import contextlib
import json

import pytest

from infermux.sdk import Capabilities, Device, Layer, MemoryEstimate, Offload, OutOfMemory
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway
from infermux_plugins import llama_server
from tests.assets import shapes
from tests.plugins.test_server_flags import installed, told
from tests.support import infermux, instances, text_of

GIB = 2**30
CPU = Device(id="cpu", memory=64 * GIB, cores=8)
BOXES = [(8,), (12,), (16,), (24,), (24, 24)]
# How each is placed on each of the boxes.
PLACED = {
    shapes.gpt_oss_20b: ["experts", "experts", "whole", "whole", "whole"],
    shapes.qwen3_30b_a3b: ["experts", "experts", "experts", "whole", "whole"],
    shapes.qwen35_27b: ["layers", "layers", "layers", "whole", "whole"],
    shapes.gemma4_e2b: ["whole"] * 5,
    shapes.glm47_flash: ["experts", "experts", "experts", "whole", "whole"],
    shapes.qwen3_32b: ["layers", "layers", "layers", "whole", "whole"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return {shape: str(shape(folder / f"{shape.__name__}.gguf")) for shape in PLACED}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("toy"), "llama-server")


@contextlib.contextmanager
def box(toy, sizes, **models):
    cards = [Device(id=f"cuda:{at}", memory=size * GIB) for at, size in enumerate(sizes)]
    listed = "".join(f";  CUDA{at}: A card (1 MiB, 1 MiB free)" for at in range(len(sizes)))
    common = {"engine": "llama-server", "python": toy, "env": {"DEVICES": listed}}
    common["env"]["PATH"] = toy.removesuffix("/python")
    config = {"models": {name: common | keys for name, keys in models.items()}}
    with run_gateway(
        config, [llama_server, ScriptedProbe(CPU, *cards)], installed=False
    ) as gateway:
        yield gateway


def explain(gateway, model="m", **question):
    return gateway.http.post("/admin/explain", json={"model": model, **question}).json()


def how(split):
    if not split:
        return "whole"
    return "layers" if split["cpu_layers"] else "experts" if split["cpu_experts"] else "cards"


@pytest.mark.slow
@pytest.mark.parametrize("sizes", BOXES)
def test_each_shape_is_placed_sensibly(toy, files, sizes):
    with box(toy, sizes, **{s.__name__: {"source": path} for s, path in files.items()}) as gateway:
        for shape, expected in PLACED.items():
            plan, budget = explain(gateway, shape.__name__), 0.9 * sizes[0] * GIB
            assert (plan["devices"], how(plan["split"])) == (
                ["cuda:0"],
                expected[BOXES.index(sizes)],
            )
            assert plan["memory"]["cuda:0"] <= budget
            if plan["split"]:
                assert plan["memory"]["cuda:0"] > 0.9 * budget
                assert plan["context"] >= 16_384
            # An agent's conversation stays on the cards as it grows, and takes a second first.
            late = explain(gateway, shape.__name__, tokens=60_000)
            assert late["devices"][0] == "cuda:0"
            assert late["context"] > 60_000
            assert len(sizes) == 1 or how(late["split"]) in ("whole", "cards")


def test_embeddings_that_are_only_looked_up_are_in_ram(toy, files):
    with box(toy, [8], m={"source": files[shapes.gemma4_e2b], "context": 4096}) as gateway:
        memory = explain(gateway)["memory"]
    assert memory["cuda:0"] < 2.3 * GIB
    assert memory["cpu"] > 1.7 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "on_card", "in_ram"),
    [
        ({}, 18.5, 0.3),
        ({"args": ["--cpu-moe"]}, 2.3, 16.6),
        ({"args": ["-ot", "ffn_.*_exps=CPU"]}, 2.3, 16.6),
        ({"args": ["-ncmoe", "24"]}, 10.4, 8.5),
        ({"args": ["--n_gpu_layers", "13"]}, 5.4, 13.5),
        ({"args": ["-ngl", "auto"]}, 18.5, 0.3),
        ({"gpu_layers": 13}, 5.4, 13.5),
        ({"args": ["-nkvo"]}, 17.9, 1.0),
    ],
)
def test_each_device_is_charged_what_the_users_options_put_there(
    toy, files, options, on_card, in_ram
):
    variant = {"source": files[shapes.qwen3_30b_a3b], "context": 8192, "options": options}
    with box(toy, [24], m=variant) as gateway:
        memory = explain(gateway)["memory"]
    assert memory == pytest.approx({"cuda:0": on_card * GIB, "cpu": in_ram * GIB}, abs=GIB / 10)


@pytest.mark.slow
def test_a_split_reaches_the_server_and_shows_in_the_commands(toy, files):
    with box(toy, [8, 8], m={"source": files[shapes.qwen3_30b_a3b]}) as gateway:
        before = infermux("explain", "m", "--url", gateway.url).stdout
        seen, split = told(gateway), instances(gateway)["m"]["split"]
        after = infermux("ps", "--url", gateway.url).stdout
    first, second = split["gpu_layers"]
    assert (seen["--tensor-split"], seen["--gpu-layers"]) == (f"{first},{second}", "all")
    assert (seen["--n-cpu-moe"], first + second) == (str(split["cpu_experts"]), 49)
    said = f"{second} layers on cuda:1, the experts of {split['cpu_experts']} in RAM"
    assert said in before
    assert said in after
    assert "qwen3_30b_a3b.gguf (17.3 GiB)" in before


def test_a_card_that_is_smaller_than_it_seems_is_remembered(tmp_path, monkeypatch):
    def loading(placement):
        layers = sum(placement.split.gpu_layers) if placement.split else 20
        return [OutOfMemory("Full.")] * (layers > 14)

    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    offload = Offload(layers=(Layer(fixed=GIB),) * 20)
    capabilities = Capabilities(
        context=4096, memory=MemoryEstimate(fixed=20 * GIB), offload=offload
    )
    probe, loads = ScriptedProbe(CPU, Device(id="cuda:0", memory=24 * GIB)), []
    for _ in range(2):
        engine = ScriptedEngine(loading=loading, capabilities=capabilities, device_kinds=("cuda",))
        config = {"models": {"m": {"engine": "scripted"}}}
        with run_gateway(config, [engine, probe], installed=False) as gateway:
            assert text_of(gateway.chat())
        loads.append([where.split and where.split.gpu_layers for _, where in engine.loads])
    assert loads == [[None, (16,), (12,)], [(12,)]]
    assert json.loads((tmp_path / "state/shortfalls.json").read_text())["version"] == 2
