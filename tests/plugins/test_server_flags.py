"""What the servers are told on hardware that isn't here. A toy stands in for them."""

import contextlib
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from infermux.sdk import Device
from infermux.testing import ScriptedProbe, run_gateway
from infermux_plugins import command, llama_server, ovms, vllm
from tests import assets
from tests.assets import shapes
from tests.plugins.files import write_tokenizer
from tests.runtime.test_supervisor import TOY, toy
from tests.support import error_of, instances, launcher, text_of

GIB = 2**30
CPU = Device(id="cpu", memory=64 * GIB, cores=8, sockets=1)
CARDS = [
    Device(id=f"cuda:{n}", name="NVIDIA RTX 3090", memory=24 * GIB, uuid=f"GPU-{n}")
    for n in range(4)
]
RADEON = Device(id="rocm:0", name="AMD GPU 0x744c", memory=24 * GIB, handles={"hip": "2"})
ARC = Device(id="intel-gpu:0", memory=16 * GIB, handles={"level-zero": "1"})


def installed(folder, name, *packages):
    """The Python of an environment in which the toy goes by `name`."""
    launcher(folder / "bin" / name, *TOY)
    for package in packages:
        (folder / f"lib/python3.12/site-packages/{package}.dist-info").mkdir(parents=True)
    return str(folder / "bin/python")


@pytest.fixture
def model(tmp_path):
    def make(template="", **config):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        sizes = {"num_attention_heads": 8, "num_hidden_layers": 8, "hidden_size": 512}
        config = {"model_type": "llama", "max_position_embeddings": 4096} | sizes | config
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(template)
        (folder / "model.safetensors").write_bytes(bytes(2**20))
        return {"engine": "vllm", "source": str(folder)}

    return make


@contextlib.contextmanager
def box(models, *devices):
    plugins = [vllm, llama_server, ovms, command, ScriptedProbe(*devices)]
    with run_gateway({"models": models}, plugins, installed=False) as gateway:
        yield gateway


def told(gateway, model="m"):
    """Each flag with the word after it, and the environment."""
    found = json.loads(text_of(gateway.chat(model=model)))
    flags = dict(zip(found["argv"], [*found["argv"][1:], None], strict=True))
    return flags | found["env"] | {"pid": found["pid"]}


def test_vllm_is_spread_over_a_number_of_cards_that_divides_its_heads(tmp_path, model):
    python = installed(tmp_path, "vllm", "vllm-0.32.0", "torch-2.13.0")
    with box({"m": model() | {"python": python, "memory": "60GiB"}}, CPU, *CARDS) as gateway:
        seen = told(gateway)
    assert (seen["--tensor-parallel-size"], seen["--gpu-memory-utilization"]) == ("4", "0.625")
    assert seen["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1,GPU-2,GPU-3"
    assert (seen["--max-model-len"], seen["VLLM_NO_USAGE_STATS"]) == ("4096", "1")


@pytest.mark.parametrize(
    ("torch", "mask", "value"),
    [
        ("2.13.0+cu130", "CUDA_VISIBLE_DEVICES", "GPU-1"),
        ("2.13.0+rocm7.1", "HIP_VISIBLE_DEVICES", "2"),
        ("2.13.0+xpu", "ZE_AFFINITY_MASK", "1"),
        ("2.13.0+cpu", "CUDA_VISIBLE_DEVICES", ""),
    ],
)
def test_vllm_gets_the_device_that_it_was_built_for(tmp_path, model, torch, mask, value):
    python = installed(tmp_path, "vllm", "vllm-0.32.0", f"torch-{torch}")
    with box({"m": model() | {"python": python}}, CPU, CARDS[1], RADEON, ARC) as gateway:
        assert told(gateway)[mask] == value


def test_vllm_says_when_its_build_is_for_another_device(tmp_path, model):
    python = installed(tmp_path, "vllm", "vllm-0.32.0+cpu")
    with box({"m": model() | {"python": python, "devices": ["cuda"]}}, CPU, *CARDS) as gateway:
        assert "built for cpu" in error_of(gateway.chat(), 400, "invalid_model")


def test_vllm_on_a_xeon(tmp_path, model):
    xeon = replace(CPU, sockets=2, features=("avx512f", "amx_bf16"))
    variant = model("<|tool_call> <channel|>", model_type="gemma4", audio_config={"a": 1})
    variant |= {"python": installed(tmp_path, "vllm", "vllm-0.32.0+cpu"), "memory": "20GiB"}
    with box({"m": variant}, xeon) as gateway:
        seen = told(gateway)
        assert gateway.http.get("/v1/models/m").json()["modalities"] == ["text", "audio"]
    assert (seen["--dtype"], seen["--tensor-parallel-size"]) == ("bfloat16", "2")
    assert 8 * GIB < int(seen["--kv-cache-memory-bytes"]) < 10 * GIB
    assert (seen["VLLM_CPU_ATTN_SPLIT_KV"], seen["VLLM_CPU_OMP_THREADS_BIND"]) == ("0", "auto")
    assert (seen["--tool-call-parser"], seen["--reasoning-parser"]) == ("gemma4", "gemma4")
    assert "--enable-sleep-mode" not in seen


@pytest.mark.slow
def test_vllm_sleeps_when_it_is_evicted_and_both_memories_count(tmp_path, model):
    variant = model() | {"python": installed(tmp_path, "vllm", "vllm-0.32.0"), "memory": "15GiB"}
    on_a_port = variant | {"options": {"listen": "port"}}
    with box({"a": variant, "b": on_a_port}, CPU, CARDS[0]) as gateway:
        first, second = told(gateway, "a"), told(gateway, "b")
        sleeper = instances(gateway)["a"]
        assert (sleeper["state"], sleeper["memory"]) == ("asleep", {"cuda:0": GIB, "cpu": 2**20})
        assert gateway.metric("model_loaded", model="a") == 0
        assert told(gateway, "a")["pid"] == first["pid"]
        assert {k: v["memory"]["cuda:0"] for k, v in instances(gateway).items()} == {"a": 15 * GIB}
    assert (first["VLLM_SERVER_DEV_MODE"], second.get("VLLM_SERVER_DEV_MODE")) == ("1", None)


def llama(tmp_path, name, *listed, **more):
    devices = ";".join(f"  {line} (24000 MiB, 23000 MiB free)" for line in listed)
    python = installed(tmp_path, name)
    env = {"DEVICES": f"Available devices:;{devices}", "PATH": f"{tmp_path}/bin"}
    source = str(assets.smol_gguf())
    return {"m": {"engine": "llama-server", "source": source, "python": python, "env": env, **more}}


@pytest.mark.downloads
def test_llama_serve_on_cuda(tmp_path):
    models = llama(tmp_path, "llama", "CUDA0: NVIDIA RTX 3090", devices=["cuda:2"])
    with box(models, CPU, *CARDS) as gateway:
        seen = told(gateway)
    assert "serve" in seen
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["--device"]) == ("GPU-2", "CUDA0")
    assert (seen["--gpu-layers"], seen["--ctx-size"]) == ("all", "8192")


@pytest.mark.downloads
def test_vulkan_numbers_the_cards_its_own_way(tmp_path):
    listed = "Vulkan0: Intel(R) UHD Graphics", "Vulkan1: AMD Radeon RX 7900 XTX (RADV NAVI31)"
    with box(llama(tmp_path, "llama-server", *listed), CPU, CARDS[0], RADEON) as gateway:
        assert told(gateway)["--device"] == "Vulkan1"
        assert instances(gateway)["m"]["devices"] == ["rocm:0"]


@pytest.mark.downloads
def test_twin_cards_on_vulkan_are_not_guessed_at(tmp_path):
    listed = "Vulkan0: NVIDIA RTX 3090", "Vulkan1: NVIDIA RTX 3090"
    models = llama(tmp_path, "llama-server", *listed, devices=["cuda:1"])
    models["named"] = models["m"] | {"options": {"device_names": {"cuda:1": "Vulkan0"}}}
    with box(models, CPU, *CARDS[:2]) as gateway:
        assert "device_names" in error_of(gateway.chat(model="m"), 400, "invalid_model")
        assert told(gateway, "named")["--device"] == "Vulkan0"


@pytest.mark.downloads
def test_twin_cards_on_vulkan_are_matched_by_address(tmp_path):
    name = "AMD Radeon RX 7900 XTX (RADV NAVI31)"
    models = llama(tmp_path, "llama-server", f"Vulkan0: {name}", f"Vulkan1: {name}")
    models["m"]["env"]["LOAD_LOG"] = ";".join(
        f"I llama_prepare_model_devices: using device Vulkan{n} ({name}) ({pci}) - 1 MiB free"
        for n, pci in enumerate(("0000:C3:00.0", "0000:03:00.0"))
    )
    cards = replace(RADEON, pci="0000:03:00.0"), replace(RADEON, id="rocm:1", pci="0000:c3:00.0")
    models = {card.id: models["m"] | {"devices": [card.id]} for card in cards}
    with box(models, CPU, *cards) as gateway:
        assert [told(gateway, card.id)["--device"] for card in cards] == ["Vulkan1", "Vulkan0"]


@pytest.mark.parametrize(
    ("architecture", "tensor"),
    [("gptoss", "blk.0.attn_norm"), ("qwen35", "v.blk.0.ln1"), ("gemma3", "blk.0.attn_norm")],
)
def test_a_gguf_in_ollamas_own_layout_is_named_as_such(tmp_path, architecture, tensor):
    source = shapes.write(tmp_path / "sha256-abc", architecture, {}, {tensor: ("F32", 32)})
    variant = {"source": str(source), "python": installed(tmp_path, "llama-server")}
    with box({"m": variant}, CPU) as gateway:
        assert "Ollama's own layout" in error_of(gateway.chat(), 400, "invalid_model")


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("template", "for_vllm", "for_ovms"),
    [
        ("LFM2.5-Instruct", "lfm2", ("lfm2", None)),
        ("LFM2.5-8B-A1B", "lfm2", ("lfm2", "qwen3")),
        ("Qwen-Qwen3-0.6B", "hermes", ("hermes3", "qwen3")),
        ("Qwen3-Coder", "qwen3_coder", ("qwen3coder", None)),
        ("openai-gpt-oss-120b", "openai", ("gptoss", "gptoss")),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3_json", ("llama3", None)),
    ],
)
def test_each_server_is_told_its_parser(tmp_path, model, template, for_vllm, for_ovms):
    variant = model(assets.template(template)) | {"python": installed(tmp_path / "v", "vllm")}
    (Path(variant["source"]) / "openvino_model.xml").write_text("<?xml version='1.0'?><net/>")
    unpacked = {"engine": "ovms", "python": installed(tmp_path / "o", "ovms")}
    write_tokenizer(Path(variant["source"]))
    model(assets.template(template))
    (tmp_path / "o/lib/python").mkdir(parents=True)
    (tmp_path / "o/lib/libopenvino.so").touch()
    with box({"vllm": variant, "ovms": variant | unpacked}, CPU) as gateway:
        assert told(gateway, "vllm")["--tool-call-parser"] == for_vllm
        seen = told(gateway, "ovms")
    assert (seen["--tool_parser"], seen.get("--reasoning_parser")) == for_ovms
    assert seen["PYTHONPATH"].startswith(f"{tmp_path}/o/lib/python")
    assert seen["LD_LIBRARY_PATH"].startswith(f"{tmp_path}/o/lib")


def test_vllms_cache_on_a_cpu_has_room_for_the_sliding_layers(tmp_path, model):
    sliding = {"model_type": "gemma3_text", "sliding_window": 1024, "num_hidden_layers": 48}
    variant = model(max_position_embeddings=2**17, **sliding) | {"context": 8192}
    variant["python"] = installed(tmp_path, "vllm", "vllm-0.32.0+cpu")
    with box({"m": variant}, CPU) as gateway:
        size = int(told(gateway)["--kv-cache-memory-bytes"])
    # Each layer keeps 2 KiB for a token: 8 for all of them, and 40 for a window and a prefill step.
    assert 8 * 8192 + 40 * (1024 + 2048) <= size / 2048 < 48 * 8192


def test_a_command_is_placed_on_a_vulkan_card_and_kept_from_nvidias():
    card = Device(id="vulkan:0", memory=8 * GIB)
    with box({"m": toy()}, CPU, card) as gateway:
        assert told(gateway)["CUDA_VISIBLE_DEVICES"] == ""
        assert gateway.chat().headers["x-infermux-device"] == card.id
