"""Sources, formats, the hub and conversion."""

import contextlib
import errno
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infermux.core.errors import DiskError, DownloadFailed
from infermux.sdk import InvalidModel, read_header, read_metadata
from infermux.system.files import link
from infermux.testing import run_gateway
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.library import obtain
from infermux.weights.sources.blobs import sha256_of
from infermux.weights.sources.source import HubSource, UrlSource, parse_source
from tests import assets
from tests.support import config_file, error_of, infermux, write_gguf
from tests.weights.hub import COMMIT

FORMATS = ("openvino", "gguf", "safetensors")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/name", HubSource("org/name")),
        ("org/name:Q4_K_M", HubSource("org/name", "Q4_K_M")),
        ("org/name:Q8_0@refs/pr/1", HubSource("org/name", "Q8_0", "refs/pr/1")),
        ("org/name@v1:Q8_0", HubSource("org/name", "Q8_0", "v1")),
        ("https://huggingface.co/org/name", HubSource("org/name")),
        ("hf.co/org/name:F16", HubSource("org/name", "F16")),
        ("http://box:8000/v1", UrlSource("http://box:8000/v1")),
        ("here/model", Path("here/model")),
        ("here/typo.gguf", Path("here/typo.gguf")),
        ("./org/name", Path("org/name")),
        ("~/m.gguf", Path.home() / "m.gguf"),
    ],
)
def test_sources(tmp_path, text, expected):
    (tmp_path / "here/model").mkdir(parents=True)
    expected = tmp_path / expected if isinstance(expected, Path) else expected
    assert parse_source(text, tmp_path) == expected


REPOSITORY = [
    "README.md",
    "mmproj-F16.gguf",
    "m-F16.gguf",
    "m-BF16.gguf",
    "m.Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "indices"),
    [(None, [4]), ("f16", [2]), ("BF16", [3]), ("UD-Q4_K_XL", [5]), ("Q8_0", [6, 7])],
)
def test_a_tag_picks_its_files(tag, indices):
    selection = ModelFinder().select(REPOSITORY, tag, "repo")
    assert list(selection.weights) == [REPOSITORY[index] for index in indices]


def test_a_missing_tag_suggests_another():
    with pytest.raises(InvalidModel, match="Did you mean 'Q4_K_M'"):
        ModelFinder().select(REPOSITORY, "Q4_K_S", "repo")


def test_format_comes_from_the_content(tmp_path):
    path = write_gguf(tmp_path / "sha256-abc", **{"general.sampling.temp": 0.5})
    weights = ModelFinder().local(path)
    metadata = read_metadata(weights)
    assert (weights.format, metadata.context, metadata.sampling.temperature) == ("gguf", 2048, 0.5)


def truncated(path, size):
    path.write_bytes(path.read_bytes()[:size])


def several(path):
    write_gguf(path.with_name("other.gguf"))
    return path.parent


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda path: truncated(path, -1), "truncated: it has"),
        (lambda path: truncated(path, 40), "ends inside its header"),
        (lambda path: truncated(path, 0), "not a GGUF"),
        (lambda path: write_gguf(path, tensors=0), "a vocabulary but no weights"),
        (lambda path: write_gguf(path, **{"llama.block_count": 0}), "impossible block_count"),
        (lambda path: write_gguf(path, "clip"), "projector"),
        (lambda path: write_gguf(path, **{"split.count": 3}), "one of 3 parts"),
        (
            lambda path: path.rename(path.with_name("m-00001-of-00002.gguf")),
            "00002.gguf is missing",
        ),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: path.unlink(), "no file or folder"),
        (several, "several GGUF models"),
    ],
)
def test_bad_files_never_reach_an_engine(tmp_path, damage, says):
    path = write_gguf(tmp_path / "m.gguf")
    result = damage(path)
    source = str(result if isinstance(result, Path) else path)
    with run_gateway({"models": {"m": {"source": source}}}) as gateway:
        assert says in error_of(gateway.chat(), 400, "invalid_model")
        assert gateway.http.get("/v1/models").status_code == 200


@given(st.dictionaries(st.integers(4, 200), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_is_read_or_refused(tmp_path_factory, changes):
    path = write_gguf(tmp_path_factory.mktemp("fuzz") / "m.gguf", list=["a", "b"])
    data = bytearray(path.read_bytes())
    for position, value in changes.items():
        data[position] = value
    path.write_bytes(data)
    with contextlib.suppress(InvalidModel):
        weights = ModelFinder().local(path)
        read_metadata(weights)
        assert sum(tensor.size for tensor in read_header(path).tensors) <= len(data)


def test_only_the_needed_file_is_fetched_and_then_no_network_is_used(hub, tmp_path, capsys):
    source = HubSource("org/ggufs", "q8_0")
    assert obtain(source, FORMATS, fetch=False) is None
    assert not hub.requests
    weights = obtain(source, FORMATS, fetch=True)
    assert hub.fetched == ["m[1]-Q8_0.gguf"]
    assert weights.path == tmp_path / f"cache/models--org--ggufs/snapshots/{COMMIT}/m[1]-Q8_0.gguf"
    assert "Downloading org/ggufs: 100%" in capsys.readouterr().err
    hub.requests.clear()
    assert obtain(source, FORMATS, fetch=True) == weights
    assert not hub.requests
    assert obtain(HubSource("org/ggufs"), FORMATS, fetch=True).path.name == "m[1]-Q4_K_M.gguf"


def test_another_programs_download_works_offline(hub, tmp_path):
    repo = tmp_path / "cache/models--org--ggufs"
    path = write_gguf(repo / f"snapshots/{COMMIT}/m.gguf")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    hub.status = 400
    assert obtain(HubSource("org/ggufs"), FORMATS, fetch=True).path == path


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (HubSource("org/gated"), "is gated. Accept its terms"),
        (HubSource("org/missing"), "no such repository"),
        (HubSource("org/ggufs", None, "v9"), "no revision 'v9'"),
    ],
)
def test_hub_refusals(hub, source, says):
    with pytest.raises(InvalidModel, match=says):
        obtain(source, FORMATS, fetch=True)


def pull(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    model = {"source": "org/ggufs", "engine": "llama-server"}
    options = {"command": [sys.executable, "-I", "-S", "-c", ""]}
    config = config_file(tmp_path, {"m": model | {"options": options}})
    return infermux("pull", "m", "--config", config, env=env)


@pytest.mark.slow
def test_an_interrupted_pull_resumes(hub, tmp_path):
    whole = write_gguf(hub.root / "org/ggufs/m[1]-Q4_K_M.gguf", tensors=300).stat().st_size
    # The header arrives, and then the connection breaks for good at one place.
    hub.spoil = lambda data: data[: max(len(data) - 1000, 0)]
    assert (cut := pull(hub, tmp_path)).returncode == 1
    assert "could not be downloaded" in cut.stderr
    hub.spoil = lambda data: data
    assert "is ready for llama-server" in pull(hub, tmp_path).stdout
    assert hub.offsets[-1] == whole - 1000
    (pulled,) = tmp_path.glob("cache/*/snapshots/*/*.gguf")
    assert pulled.read_bytes() == (hub.root / "org/ggufs" / pulled.name).read_bytes()


@pytest.mark.slow
def test_pull_checks_what_arrives_and_what_it_has(hub, tmp_path):
    hub.spoil = lambda data: data[:-1] + b"!"
    assert "checksum is wrong" in pull(hub, tmp_path).stderr
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    hub.spoil = lambda data: data
    assert pull(hub, tmp_path).returncode == 0
    (pulled,) = tmp_path.glob("cache/*/snapshots/*/*.gguf")
    pulled.write_bytes((whole := pulled.read_bytes())[:-1] + b"!")
    assert "was damaged" in pull(hub, tmp_path).stdout
    assert pulled.read_bytes() == whole


def test_weights_must_have_the_configs_checksum(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    keys = {"source": str(path), "engine": "openvino"}
    models = {"m": keys | {"sha256": sha256_of(path).upper()}, "other": keys | {"sha256": "0" * 64}}
    with run_gateway({"models": models}) as gateway:
        found = [
            m["variants"][0]["problem"] for m in gateway.http.get("/admin/models").json()["models"]
        ]
    assert ["`sha256`" in problem for problem in found] == [False, True]


def test_a_hub_failure_can_be_retried(hub):
    hub.status = 418
    with pytest.raises(DownloadFailed, match="Check the network"):
        obtain(HubSource("org/ggufs"), FORMATS, fetch=True)


@pytest.mark.slow
def test_what_no_engine_could_run_is_refused_before_its_weights_are_fetched(hub):
    folder = hub.root / "org/gemma"
    folder.mkdir()
    config = {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"large")
    with run_gateway({"models": {"m": {"source": "org/gemma"}}}) as gateway:
        message = error_of(gateway.chat(), 400, "invalid_model")
    assert re.findall("`(.*?)`", message) == ["infermux engines install llamacpp"]
    assert hub.fetched == ["config.json"]


def test_a_download_that_cannot_fit_is_not_begun(hub, monkeypatch):
    write_gguf(hub.root / "org/ggufs/m[1]-Q4_K_M.gguf", tensors=300)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(DiskError, match=r"disk is full.*needs \d+ KiB"):
        obtain(HubSource("org/ggufs"), FORMATS, fetch=True)
    assert hub.offsets == [0], "only its header"


@pytest.mark.slow
def test_serving_only_a_bad_source_exits_with_one_message(hub, tmp_path):
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    done = infermux("serve", "--port", 0, "org/gated", env=environment)
    assert (done.returncode, done.stderr.count("is gated")) == (2, 1)


@pytest.fixture
def smol(tmp_path, monkeypatch):
    """SmolLM2 as a local folder, with an empty home to convert it into."""
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path / "home"))
    folder = tmp_path / "smol"
    folder.mkdir()
    for file in assets.smol_folder().iterdir():
        link(folder / file.name, file)
    return folder


@pytest.mark.downloads
def test_a_disk_that_fills_during_conversion_leaves_nothing_behind(smol, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, run_gateway({"models": {"m": {"source": str(smol)}}}) as g:
        patch.setattr(gguf.quants, "quantize", full)
        assert "INFERMUX_HOME" in error_of(g.chat(), 400, "disk_error")
    assert not [f for f in (tmp_path / "home/cache").rglob("*") if f.is_file() and f.stat().st_size]
    weights = obtain(smol, ["gguf"], fetch=True)
    assert read_metadata(weights).context == 8192
    assert obtain(smol, ["gguf"], fetch=False) == weights
    (smol / "chat_template.jinja").write_text("{{ changed }}")
    assert obtain(smol, ["gguf"], fetch=False) is None


@pytest.mark.downloads
def test_truncated_safetensors(smol):
    file = smol / "model.safetensors"
    with file.open("rb") as whole:
        start = whole.read(10**6)
    file.unlink()
    file.write_bytes(start)
    with pytest.raises(InvalidModel, match="truncated or damaged"):
        obtain(file, ["gguf"], fetch=True)


@pytest.mark.downloads
def test_a_conversion_needs_every_tensor_and_the_named_file(smol):
    link(smol / "tuned.safetensors", smol / "model.safetensors")
    with pytest.raises(InvalidModel, match="not part of the model"):
        obtain(smol / "tuned.safetensors", ["gguf"], fetch=True)
    config = json.loads((smol / "config.json").read_text())
    (smol / "config.json").unlink()
    (smol / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with pytest.raises(InvalidModel, match="no tensor lm_head"):
        obtain(smol, ["gguf"], fetch=True)
    (smol / "model.safetensors").rename(smol / "model-00001-of-00002.safetensors")
    with pytest.raises(InvalidModel, match=r"00002-of-00002\.safetensors is missing"):
        obtain(smol, ["gguf"], fetch=True)
