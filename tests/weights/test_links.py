"""Links to the hub, wherever a source is given."""

import json
from pathlib import Path

import pytest
import tomli
from click.testing import CliRunner

from infermux.cli import cli
from infermux.config.command_line import sources_config
from infermux.core.errors import InvalidModel
from infermux.registry import Plugins
from infermux.sdk import Capabilities
from infermux.testing import run_gateway
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.library import obtain
from infermux.weights.sources.selecting import select
from infermux.weights.sources.source import (
    HubSource,
    UrlSource,
    normalize_source,
    parse_source,
    short_name,
)
from tests.support import free_port, write_gguf

REPO = "https://huggingface.co/org/name"
SPLIT = "Q8_0/m-Q8_0-0000{}-of-00002.gguf"


def at(path, revision=None):
    return HubSource("org/name", None, revision, path)


@pytest.mark.parametrize(
    ("link", "source", "name"),
    [
        (f"{REPO}/", at(None), "name"),
        (" HTTP://WWW.HuggingFace.co/org/name?library=x#usage\n", at(None), "name"),
        ("www.hf.co/org/name/tree/main", at(None), "name"),
        ("hf://org/name", at(None), "name"),
        (f"{REPO}?show_file_info=", at(None), "name"),
        (f"{REPO}/tree/v1.0/", at(None, "v1.0"), "name"),
        (f"{REPO}/tree/refs%2Fpr%2F3", at(None, "refs/pr/3"), "name"),
        ("hf.co/org/name:Q8_0", HubSource("org/name", "Q8_0"), "name:Q8_0"),
        (f"{REPO}%3AQ8_0", HubSource("org/name", "Q8_0"), "name:Q8_0"),
        ("hf.co/org/name:latest", at(None), "name"),
        (f"{REPO}/resolve/main/m-Q8_0.gguf?download=true", at("m-Q8_0.gguf"), "m-Q8_0"),
        (f"{REPO}?show_file_info=sub%2Fm-F16.gguf", at("sub/m-F16.gguf"), "m-F16"),
        (f"{REPO}/blob/refs/pr/3/a%20b/m%2B%2525.gguf", at("a b/m+%25.gguf", "refs/pr/3"), "m+%25"),
        (f"{REPO}/blob/main/{SPLIT.format(2)}", at(SPLIT.format(2)), "m-Q8_0"),
        (f"{REPO}/blob/main/model.gguf", at("model.gguf"), "name"),
        (f"{REPO}/blob/main/ggml-model-q4_0.gguf", at("ggml-model-q4_0.gguf"), "name:q4_0"),
        (f"{REPO}/blob/main/config.json#L3", at("config.json"), "name"),
        (f"{REPO}/blob/main/sft/model.safetensors", at("sft/model.safetensors"), "name:sft"),
        (f"{REPO}/blob/main/en/amy.onnx.json", at("en/amy.onnx"), "amy"),
        (f"{REPO}/tree/main/Q8_0", at("Q8_0/"), "name:Q8_0"),
    ],
)
def test_a_link_is_read_named_and_written(tmp_path, link, source, name):
    assert parse_source(link, tmp_path) == source
    assert list(sources_config([link])) == [name]
    assert parse_source(normalize_source(link, tmp_path), tmp_path) == source


@pytest.mark.parametrize(
    ("link", "said"),
    [
        ("https://huggingface.co/datasets/squad", "a dataset"),
        ("hf.co/datasets/org/name/blob/main/m.gguf", "a dataset"),
        ("hf://datasets/org/name", "a dataset"),
        ("https://www.huggingface.co/spaces/org/name", "a Space"),
        ("https://hf.co/collections/org/name-123", "a collection"),
        ("https://huggingface.co", "a page"),
        ("hf.co/org", "a page"),
        (f"{REPO}/discussions/1", "a page"),
        (f"{REPO}/blob/main/%2E%2E/m.gguf", "a page"),
    ],
)
def test_a_link_to_anything_else_says_what_it_is(tmp_path, link, said):
    with pytest.raises(InvalidModel, match=f"is {said}.*not a model"):
        parse_source(link, tmp_path)


def test_servers_and_folders_are_not_taken_for_the_hub(tmp_path):
    for url in ("https://router.huggingface.co/v1", "https://hf.co.example.com/org/name"):
        assert parse_source(url, tmp_path) == UrlSource(url)
    for folder in ("org/name", "hf.co/org/name"):
        (tmp_path / folder).mkdir(parents=True)
        assert parse_source(folder, tmp_path) == tmp_path / folder
    assert normalize_source(REPO, tmp_path) == REPO


GGUFS = ["m-Q4_K_M.gguf", "old/m-Q4_K_M.gguf", SPLIT.format(1), SPLIT.format(2), "mmproj-F16.gguf"]
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
FOLDER = [*SHARDS, "config.json", "tokenizer.json", "1_Pooling/config.json", "README.md"]
EXPORTS = ["onnx/model.onnx", "onnx/model_int8.onnx"]
IR = ["openvino/openvino_model.xml", "openvino/openvino_model.bin"]
VOICES = ["en/amy.onnx", "en/amy.onnx.json", "de/amy.onnx", "de/amy.onnx.json"]


@pytest.mark.parametrize(
    ("names", "path", "wanted"),
    [
        (GGUFS, GGUFS[1], [GGUFS[1], GGUFS[4]]),
        (GGUFS, SPLIT.format(2), GGUFS[2:]),
        (GGUFS, "Q8_0/", GGUFS[2:]),
        ([*GGUFS, "config.json"], "config.json", [GGUFS[0], GGUFS[4]]),
        (GGUFS + FOLDER, SHARDS[1], SHARDS),
        (GGUFS + FOLDER, "config.json", SHARDS),
        (FOLDER, "1_Pooling/config.json", SHARDS),
        (FOLDER + EXPORTS + IR, EXPORTS[0], EXPORTS[:1]),
        (FOLDER + EXPORTS + IR, EXPORTS[1], EXPORTS[1:]),
        (FOLDER + EXPORTS + IR, IR[1], IR),
        (VOICES, "en/amy.onnx", ["en/amy.onnx"]),
        (["m.litertlm", "m-web.litertlm"], "m-web.litertlm", ["m-web.litertlm"]),
    ],
)
def test_a_link_picks_its_files(names, path, wanted):
    assert list(select(at(path), ModelFinder(), dict.fromkeys(names, 1)).large_files) == wanted


@pytest.mark.parametrize(
    ("path", "readable", "said"),
    [
        ("m-Q4_K_S.gguf", None, "has no m-Q4_K_S.gguf. Did you mean"),
        ("README.md", None, "README.md in org/name is not a model"),
        (GGUFS[0], ["safetensors"], "an engine that reads gguf"),
    ],
)
def test_no_other_file_takes_the_place_of_a_linked_one(path, readable, said):
    with pytest.raises(InvalidModel, match=said):
        select(at(path), ModelFinder(readable), dict.fromkeys(GGUFS + FOLDER, 1))


def fetched(link, formats, fetch=True):
    return obtain(parse_source(link, Path.cwd()), formats, fetch=fetch)


def test_only_the_linked_gguf_is_fetched_and_is_then_found_in_the_cache(hub):
    write_gguf(hub.root / "org/name/m-Q8_0.gguf")
    parts = [SPLIT.format(number) for number in (1, 2)]
    for count, part in enumerate(parts, 2):
        write_gguf(hub.root / "org/name" / part, tensors=count, **{"split.count": 2})
    link = f"{REPO}/resolve/main/{parts[1]}?download=true"
    weights = fetched(link, ["gguf"])
    assert [f"{file.parent.name}/{file.name}" for file in weights.files] == parts
    assert set(hub.fetched) == set(parts)
    hub.requests.clear()
    assert (fetched(link, ["gguf"], fetch=False), hub.requests) == (weights, [])


def test_a_linked_projector_is_refused(hub):
    write_gguf(hub.root / "org/ggufs/vision.gguf", "clip")
    with pytest.raises(InvalidModel, match=r"org/ggufs.vision.gguf is a projector"):
        fetched("hf.co/org/ggufs/blob/main/vision.gguf", ["gguf"])


@pytest.mark.parametrize("folder", ["", "sft/"])
@pytest.mark.parametrize("file", ["config.json", SHARDS[1]])
def test_a_link_into_a_folder_fetches_that_model(hub, folder, file):
    write_gguf(hub.root / "org/name/m-Q8_0.gguf")
    (hub.root / "org/name/sft").mkdir()
    for name in ("config.json", *SHARDS):
        for place in ("", "sft/"):
            (hub.root / "org/name" / place / name).write_text(json.dumps({"is": place + name}))
    link, formats = f"{REPO}/blob/main/{folder}{file}", ["gguf", "safetensors"]
    weights = fetched(link, formats)
    assert weights.files == tuple(weights.path / name for name in SHARDS)
    assert json.loads((weights.path / "config.json").read_text()) == {"is": f"{folder}config.json"}
    assert {name for name in hub.fetched if "json" not in name} == {folder + s for s in SHARDS}
    assert fetched(link, formats, fetch=False) == weights
    assert short_name(parse_source(link, Path.cwd())) == ("name:sft" if folder else "name")


@pytest.fixture
def config(hub, tmp_path, monkeypatch):
    async def accept(engine, variant):
        return Capabilities()

    for engine in Plugins().engines.values():
        monkeypatch.setattr(type(engine), "inspect", accept)
    (file := tmp_path / "config.toml").write_text(f"[server]\nport = {free_port()}\n[models]\n")
    monkeypatch.setenv("INFERMUX_CONFIG", str(file))
    return file


def sources_in(file):
    return {name: one["source"] for name, one in tomli.loads(file.read_text())["models"].items()}


LINK = "https://www.huggingface.co/org/ggufs/resolve/main/m%5B1%5D-Q8_0.gguf?download=true"
KEPT = "hf.co/org/ggufs/blob/main/m%5B1%5D-Q8_0.gguf"


def test_add_and_pull_take_links(hub, config):
    for command in (["add", "https://www.huggingface.co/org/name/tree/v2"], ["add", LINK]):
        assert CliRunner().invoke(cli, command).exit_code == 0
    assert sources_in(config) == {"name": "org/name@v2", "m[1]-Q8_0": KEPT}
    done = CliRunner().invoke(cli, ["pull", LINK])
    assert (done.exit_code, set(hub.fetched)) == (0, {"m[1]-Q8_0.gguf"}), done.output


def test_the_dashboard_and_ollamas_pull_take_links(hub, config):
    repo = "https://huggingface.co/org/ggufs/tree/main"
    with run_gateway(config) as gateway:
        post = gateway.http.post
        assert post("/admin/preview", json={"source": LINK}).json()["model"] == "m[1]-Q8_0"
        assert post("/admin/add", json={"source": LINK}).is_success
        for link in (repo, repo, LINK):
            assert post("/api/pull", json={"model": link, "stream": False}).is_success
        assert post("/api/show", json={"model": repo}).is_success
        refused = post("/api/pull", json={"model": "https://huggingface.co/spaces/org/name"})
    assert (refused.status_code, "a Space" in refused.json()["error"]) == (400, True)
    assert sources_in(config) == {"m[1]-Q8_0": KEPT, "ggufs": repo}
