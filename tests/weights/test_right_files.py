"""Choosing among the files that real repositories hold, and judging a model before its download."""

import json
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import tomli
from safetensors.numpy import save_file
from tqdm import TMonitor

from infermux.core.errors import Cancelled, DownloadFailed
from infermux.sdk import Device, InvalidModel
from infermux.testing import ScriptedProbe, run_gateway
from infermux.weights.formats.finder import ModelFinder, OtherFormat
from infermux.weights.library import obtain
from infermux.weights.sources import blobs
from infermux.weights.sources.local import models_on_disk
from infermux.weights.sources.source import HubSource
from infermux_plugins import llama_server, openvino
from tests.assets import ROOT, shapes
from tests.plugins.test_server_flags import installed
from tests.support import config_file, error_of, infermux, launcher, write_gguf

GIB = 2**30
CPU = Device(id="cpu", memory=64 * GIB)
# Sizes are in GB.
GPT_OSS = {"gpt-oss-20b-MXFP4.gguf": 12, "eagle3-gpt-oss-20b-Q8_0.gguf": 1}
GPT_OSS |= {"eagle3-gpt-oss-20b-BF16.gguf": 2}
GEMMA = {
    "gemma-4-26B-A4B-it-UD-Q4_K_M.gguf": 17,
    "gemma-4-26B-A4B-it-MXFP4_MOE.gguf": 16,
    "gemma-4-26B-A4B-it-Q8_0.gguf": 27,
    "BF16/gemma-4-26B-A4B-it-BF16-00001-of-00002.gguf": 49,
    "BF16/gemma-4-26B-A4B-it-BF16-00002-of-00002.gguf": 1,
    "mtp-gemma-4-26B-A4B-it.gguf": 1,
    "MTP/mtp-gemma-4-26B-A4B-it-BF16.gguf": 1,
    "MTP/gemma-4-26B-A4B-it-Q8_0-MTP.gguf": 1,
    "imatrix_unsloth.gguf": 1,
    "mmproj-BF16.gguf": 1,
    "mmproj-F16.gguf": 1,
}


@pytest.mark.parametrize(
    ("sizes", "tag", "chosen"),
    [
        (GPT_OSS, None, ["gpt-oss-20b-MXFP4.gguf"]),
        (GPT_OSS, "eagle3-gpt-oss-20b-BF16", ["eagle3-gpt-oss-20b-BF16.gguf"]),
        (GEMMA, None, ["gemma-4-26B-A4B-it-UD-Q4_K_M.gguf", "mmproj-BF16.gguf"]),
        (GEMMA, "q8_0", ["gemma-4-26B-A4B-it-Q8_0.gguf", "mmproj-BF16.gguf"]),
        (GEMMA, "MXFP4_MOE", ["gemma-4-26B-A4B-it-MXFP4_MOE.gguf", "mmproj-BF16.gguf"]),
        (GEMMA, "mxfp4", ["gemma-4-26B-A4B-it-MXFP4_MOE.gguf", "mmproj-BF16.gguf"]),
        (
            GEMMA,
            "BF16",
            [*(name for name in GEMMA if name.startswith("BF16/")), "mmproj-BF16.gguf"],
        ),
        ({"m-Q8_0-MTP.gguf": 1, "m-F16.gguf": 50}, None, ["m-F16.gguf"]),
        ({"m-MTP-Q4_K_M.gguf": 16, "m-MTP-Q8_0.gguf": 28}, None, ["m-MTP-Q4_K_M.gguf"]),
        ({"m-Q4_K_M-imatrix.gguf": 5, "m-Q8_0.gguf": 8}, None, ["m-Q4_K_M-imatrix.gguf"]),
        ({"m-imatrix.gguf": 1, "m-Q2_K.gguf": 8}, None, ["m-Q2_K.gguf"]),
    ],
)
def test_a_model_is_told_from_its_companions_by_name(sizes, tag, chosen):
    sizes = {name: size * 10**9 for name, size in sizes.items()}
    found = ModelFinder().select(sizes, tag, "org/name")
    assert [name for name in found.large_files if name != found.mtp_head] == chosen


@pytest.mark.parametrize(
    ("sizes", "head"),
    [
        (GEMMA, "MTP/gemma-4-26B-A4B-it-Q8_0-MTP.gguf"),
        (GPT_OSS, None),
        ({"m-Q4_K_M.gguf": 32, "mtp-m-BF16.gguf": 2, "mtp-m-Q8_0.gguf": 1}, "mtp-m-Q8_0.gguf"),
        ({"m-Q4_K_M.gguf": 7, "mtp-m.gguf": 1}, None),
        ({"m-Q4_K_M.gguf": 16, "other-Q8_0.gguf": 30, "mtp-other.gguf": 1}, None),
    ],
)
def test_a_models_own_small_mtp_head_comes_with_it(sizes, head):
    sizes = {name: size * 10**9 for name, size in sizes.items()}
    assert ModelFinder().select(sizes, None, "org/name").mtp_head == head


def test_a_model_is_whole_without_its_head(hub):
    write_gguf(hub.root / "org/headed/m-Q8_0.gguf", tensors=90)
    write_gguf(hub.root / "org/headed/mtp-m.gguf", "gemma4-assistant")
    head = obtain(HubSource("org/headed"), ["gguf"], fetch=True).mtp_head
    assert head.name == "mtp-m.gguf"
    head.unlink()
    hub.requests.clear()
    assert obtain(HubSource("org/headed"), ["gguf"], fetch=True).mtp_head is None
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "types", "chosen"),
    [
        ("gemma4-e2b", ("F16", "BF16", "Q8_0"), "BF16"),
        ("gemma-4-E2B-it", ("Q8_0", "F32", "F16"), "F16"),
        ("gemma-3-4b-it", ("BF16", "F16"), "F16"),
        ("medgemma-4b-it", ("BF16", "F16"), "F16"),
    ],
)
def test_only_gemma_4_prefers_a_bf16_projector(model, types, chosen):
    names = [f"{model}-Q4_K_M.gguf", *(f"mmproj-{each}.gguf" for each in types)]
    assert ModelFinder().select(names, None, "org/name").large_files[-1] == f"mmproj-{chosen}.gguf"


def test_a_tag_that_only_a_draft_has_is_refused():
    with pytest.raises(InvalidModel, match=r"no GGUF tagged 'BF16'.*MXFP4"):
        ModelFinder().select(GPT_OSS, "BF16", "org/name")


def companions(folder):
    """Files with the names of models, of which only one is."""
    write_gguf(folder / "a-Q4_K_M.gguf", "gemma4-assistant")
    write_gguf(folder / "b-Q4_K_M.gguf", "eagle3")
    write_gguf(folder / "c-Q4_K_M.gguf", **{"general.type": "imatrix"})
    head = {"blk.64.nextn.enorm": ("F32", 32)}
    shapes.write(folder / "d-Q4_K_M.gguf", "qwen35", {"nextn_predict_layers": 1}, head)
    return write_gguf(folder / "the-model-Q8_0.gguf")


def test_a_model_is_told_from_its_companions_by_header_in_a_folder(tmp_path):
    model = companions(tmp_path)
    projector = write_gguf(tmp_path / "mmproj-F16.gguf", "clip")
    for source in (tmp_path, model):
        weights = ModelFinder().local(source)
        assert (weights.path, weights.projector) == (model, projector)
    found = [one.source for one in models_on_disk([tmp_path]) if one.origin == "your folder"]
    assert found == [str(model)]


def test_a_small_model_with_a_drafts_word_in_its_name_is_still_one(tmp_path):
    write_gguf(tmp_path / "large-Q4_K_M.gguf", tensors=9)
    write_gguf(tmp_path / "small-MTP-Q4_K_M.gguf")
    with pytest.raises(InvalidModel, match="holds several"):
        ModelFinder().local(tmp_path)


@pytest.mark.parametrize("serves_parts", [True, False])
def test_a_file_that_only_the_hubs_client_can_fetch(hub, monkeypatch, serves_parts):
    monkeypatch.setattr(blobs, "MAX_HTTP_BYTES", 1000)
    hub.serves_parts, seen = serves_parts, []
    assert obtain(
        HubSource("org/ggufs"), ["gguf"], fetch=True, check_preview=seen.append
    ).path.is_file()
    assert [bool(preview.weights) for preview in seen] == [serves_parts]


def test_and_on_the_hub_after_which_no_network_is_needed(hub, tmp_path):
    model = companions(hub.root / "org/mixed")
    weights = obtain(HubSource("org/mixed"), ["gguf"], fetch=True)
    assert [file.name for file in tmp_path.glob("cache/*/snapshots/*/*")] == [model.name]
    hub.requests.clear()
    assert (obtain(HubSource("org/mixed"), ["gguf"], fetch=False), hub.requests) == (weights, [])


def test_a_download_leaves_no_thread_to_watch_its_progress_bar(hub):
    before = set(threading.enumerate())
    assert obtain(HubSource("org/ggufs"), ["gguf"], fetch=True).path.is_file()
    assert [t for t in set(threading.enumerate()) - before if isinstance(t, TMonitor)] == []


def test_identical_files_all_arrive_where_there_are_no_links(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    (folder := hub.root / "org/twins").mkdir()
    names = [f"openvino_part{n}_model.xml" for n in range(24)]
    for name in ("openvino_model.xml", *names):
        (folder / name).write_text("<?xml version='1.0'?><net/>")
        (folder / name).with_suffix(".bin").write_bytes(b"weights")
    (folder / "config.json").write_text("{}")
    found = obtain(HubSource("org/twins"), ["openvino"], fetch=True).path
    assert not any(file.is_symlink() for file in found.iterdir())
    assert {file.name: file.read_bytes() for file in found.iterdir()} == {
        file.name: file.read_bytes() for file in folder.iterdir()
    }


def test_a_safetensors_index_is_followed(hub):
    (folder := hub.root / "org/fp8").mkdir()
    parts = ["layers-0.safetensors", "outside.safetensors"]
    for name in (*parts, "consolidated.safetensors"):
        save_file({"w": np.ones(8, np.float16)}, folder / name)
    index = {"weight_map": dict(zip("ab", parts, strict=True))}
    for name, content in (
        ("config", {}),
        ("hf_quant_config", {}),
        ("model.safetensors.index", index),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))
    for source, fetch in (
        (HubSource("org/fp8"), True),
        (HubSource("org/fp8"), False),
        (folder, False),
    ):
        weights = obtain(source, ["safetensors"], fetch=fetch)
        assert [file.name for file in weights.files] == parts
        assert (weights.path / "hf_quant_config.json").is_file()
    assert "consolidated.safetensors" not in hub.fetched
    (folder / parts[1]).unlink()
    with pytest.raises(InvalidModel, match=r"outside\.safetensors is missing"):
        obtain(folder, ["safetensors"], fetch=False)
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../x.safetensors"}}'
    )
    with pytest.raises(InvalidModel, match="outside the model's folder"):
        obtain(folder, ["safetensors"], fetch=False)


@pytest.fixture
def large(hub):
    (folder := hub.root / "org/large").mkdir()
    shapes.qwen3_30b_a3b(folder / "large-Q4_K_M.gguf")
    return "org/large"


def test_a_gguf_that_no_engine_reads_is_refused_from_its_header(hub, large, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    config = {"models": {"m": {"source": large}}}
    with run_gateway(
        config, [openvino, llama_server, ScriptedProbe(CPU)], installed=False
    ) as gateway:
        message = error_of(gateway.chat(), 400, "invalid_model")
    assert "'qwen3moe'" in message
    assert "`infermux engines install llamacpp`" in message
    assert (hub.offsets, list(tmp_path.glob("cache/*/blobs/*"))) == ([0], [])


@pytest.mark.parametrize(("ram", "fits"), [(64, True), (4, False)])
def test_explain_says_what_would_be_fetched_and_whether_it_fits(hub, large, tmp_path, ram, fits):
    env = {"DEVICES": "  CUDA0: A card (1 MiB, 1 MiB free)", "PATH": f"{tmp_path}/toy/bin"}
    variant = {"source": large, "python": installed(tmp_path / "toy", "llama-server"), "env": env}
    probe = ScriptedProbe(Device(id="cpu", memory=ram * GIB), Device(id="cuda:0", memory=12 * GIB))
    with run_gateway({"models": {"m": variant}}, [llama_server, probe], installed=False) as gateway:
        plan = gateway.http.post("/admin/explain", json={"model": "m"}).json()
    assert plan["files"] == {
        "large-Q4_K_M.gguf": (hub.root / large / "large-Q4_K_M.gguf").stat().st_size
    }
    assert (plan["action"], plan["fits"]) == ("fetch" if fits else "refuse", fits)
    assert plan["split"]["cpu_experts"] if fits else "No split fits" in plan["others"]["default"]
    assert not list(tmp_path.glob("cache/*/blobs/*"))


@pytest.mark.slow
def test_pull_says_so_too(hub, tmp_path):
    options = {"command": [sys.executable, "-I", "-S", "-c", ""]}
    variant = {"source": "org/ggufs", "engine": "llama-server", "options": options}
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    config = config_file(
        tmp_path, {"m": {"variants": [variant | {"engine": "vllm", "options": {}}, variant]}}
    )
    done = infermux("pull", "m", "--config", config, env=env)
    assert (done.returncode, "skipped: m/vllm" in done.stderr) == (0, True)
    said = done.stdout
    assert "files:   m[1]-Q4_K_M.gguf (4 KiB)\n  fits:    yes\n" in said


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"ratelimit": '"api";r=0;t=55'}, 55),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 1),
        ({"server": "says nothing"}, 10),
    ],
)
def test_too_many_requests_are_waited_out_as_told(hub, monkeypatch, headers, seconds):
    # The hub's own client waits for the list of files.
    left, waits = {"resolve": 3}, []

    def limit(action):
        left[action] = left.get(action, 0) - 1
        return headers if left[action] >= 0 else None

    hub.limit = limit
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": waits.append}))
    assert obtain(HubSource("org/ggufs"), ["gguf"], fetch=True).path.is_file()
    assert waits == [seconds] * 3


def test_the_waits_for_one_request_have_a_limit_in_total(hub, monkeypatch):
    waits, hub.limit = [], {"resolve": {"retry-after": "400"}}.get
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": waits.append}))
    with pytest.raises(DownloadFailed, match="a wait of 400 s"):
        obtain(HubSource("org/ggufs"), ["gguf"], fetch=True)
    assert waits == [400, 400]


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ValueError(), 4), (OSError(), 1), (Cancelled.by_admin(), 1), (KeyboardInterrupt(), 1)],
)
def test_which_failures_of_a_download_are_retried(tmp_path, monkeypatch, error, attempts):
    monkeypatch.setattr(blobs, "_append", append := Mock(side_effect=error))
    with pytest.raises(type(error)):
        blobs.fetch_prefix("unused", tmp_path / "partial", 10, up_to=10)
    assert append.call_count == attempts


def test_a_refused_preview_names_the_repository_and_keeps_the_errors_fields(hub):
    def refuse(preview):
        raise OtherFormat.of(f"{preview.weights.path} is of no use.", "", ["onnx"])

    with pytest.raises(OtherFormat, match=r"^org/ggufs.m\[1\]-Q4_K_M.gguf is of no") as raised:
        obtain(HubSource("org/ggufs"), ["gguf"], fetch=True, check_preview=refuse)
    assert raised.value.formats == ("onnx",)


def test_a_wait_that_is_too_long_is_an_error_to_retry(hub):
    hub.limit = {"resolve": {"retry-after": "3600"}}.get
    with pytest.raises(DownloadFailed, match="a wait of 3600 s"):
        obtain(HubSource("org/ggufs"), ["gguf"], fetch=True)


@pytest.mark.parametrize(
    ("card", "listed", "variant"),
    [
        ("cuda:0", "CUDA0", "gguf"),
        ("rocm:0", "Vulkan0", "gguf"),
        ("intel-gpu:0", "Vulkan0", "openvino"),
    ],
)
def test_the_default_config_gives_gemma_whatever_card_there_is(
    hub, tmp_path, monkeypatch, card, listed, variant
):
    (folder := hub.root / "unsloth/gemma-4-E2B-it-GGUF").mkdir(parents=True)
    shapes.gemma4_e2b(folder / "gemma-4-E2B-it-Q4_K_M.gguf")
    write_gguf(folder / "mtp-gemma-4-E2B-it.gguf", "gemma4-assistant")
    write_gguf(hub.root / "OpenVINO/gemma-4-E2B-it-int4-ov/openvino_model.xml")
    listing = f"print('  {listed}: AMD or NVIDIA (1 MiB, 1 MiB free)')"
    launcher(tmp_path / "llama-server", sys.executable, "-I", "-S", "-c", listing)
    monkeypatch.setenv("PATH", str(tmp_path))
    models = tomli.loads((ROOT / "config.toml").read_text())["models"]
    plugins = [openvino, llama_server, ScriptedProbe(CPU, Device(id=card, memory=8 * GIB))]
    with run_gateway({"models": {"m": models["gemma-4-e2b"]}}, plugins, installed=False) as gateway:
        plan = gateway.http.post("/admin/explain", json={"model": "m"}).json()
    assert (plan["action"], plan["variant"]) == ("fetch", variant)
    assert variant == "openvino" or plan["devices"] == [card]
