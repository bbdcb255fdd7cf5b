"""What a release stored opens whole."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from infermux.core.builds import installation
from infermux.fleet import shortfalls
from infermux.sdk import read_header, read_metadata
from infermux.testing import run_gateway
from infermux.weights.sources.fetched import fetched_files
from tests.compatibility import scenes
from tests.compatibility.scenes import GIB


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    return tmp_path


def put(file, folder, name=None):
    folder.mkdir(parents=True)
    return shutil.copyfile(file, folder / (name or file.name))


def test_config(release, home, monkeypatch):
    command = [sys.executable, "-m", "infermux", "check", "--config", release / "config.toml"]
    with run_gateway({}) as remote:
        monkeypatch.setenv("ATTIC", remote.url)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("is valid, with 3 models.\n")


def test_the_config_has_every_key(release):
    text = (release / "config.toml").read_text()
    keys = {
        key.rpartition(".")[2] for key in json.loads((release / "config_keys.json").read_text())
    }
    assert [key for key in keys if f"{key} = " not in text] == []


def test_measurements(release, home):
    put(release / "measurements.json", home / "state")
    with scenes.box() as (gateway, _, _):
        (variant,) = gateway.http.get("/admin/models").json()["models"][0]["variants"]
    assert (variant["measured"], variant["memory"]) == (True, 9 * GIB)


def test_tuning(release, home):
    put(release / "tuning.json", home / "state")
    with scenes.box() as (gateway, engine, _):
        gateway.chat().raise_for_status()
    ((_, placement),) = engine.loads
    assert (placement.devices[0].id, placement.threads) == ("cpu", 3)


def test_a_marker_of_a_load_that_crashed(release, home):
    shutil.copytree(release / "loading", home / "state/loading")
    with scenes.box() as (gateway, engine, _):
        assert "ended while it was last loading" in gateway.chat().text
    assert not engine.loads


def test_a_converted_model(release, home):
    source = scenes.dated_copy(release / "tiny", home / "tiny")
    folder, name = home / "cache/converted/v1", scenes.converted_name(source)
    stored = put(release / "converted.gguf", folder, name)
    with scenes.reading(source, "gguf") as (gateway, engine):
        gateway.chat().raise_for_status()
    weights = engine.loads[0][0].weights
    assert [weights.path] == [stored] == list(folder.iterdir())
    assert (read_metadata(weights).vocabulary_size, len(read_header(stored).tensors)) == (257, 11)


def test_a_snapshot(release, home):
    file = scenes.dated_copy(release / "tiny", home / "tiny") / "model.safetensors"
    put(release / "snapshot.state", home / "cache/snapshots/v1", scenes.snapshot_name(file))
    snapshots = scenes.snapshots_of(file)
    (snapshot,) = snapshots.all()
    assert (snapshot.tokens, snapshot.least) == (scenes.TOKENS, 7)
    assert snapshots.read(snapshot) == (scenes.STATE, "disk")


def test_shortfalls(later_release, home, monkeypatch):
    put(later_release / "shortfalls.json", home / "state")
    # They expire.
    monkeypatch.setattr(shortfalls, "time", SimpleNamespace(time=lambda: 0))
    assert shortfalls.Shortfalls().caps("variant", [scenes.CARD]) == {"cuda:0": 20 * GIB}


def test_the_list_of_fetched_weights(later_release, home, monkeypatch):
    put(later_release / "fetched.json", home / "state")
    monkeypatch.chdir(scenes.dated_copy(later_release / "tiny", home / "tiny"))
    found = {file.name: facts.repo for file, facts in fetched_files().items()}
    assert found == {"model.safetensors": "org/tiny"}


def test_a_keys_snapshots_keep_their_salt(later_release, home):
    shutil.copytree(later_release / "cache-secret", home / "state/cache-secret")
    assert scenes.cache_salt() == (later_release / "cache-salt.txt").read_text()


def test_an_installed_engine(later_release, home):
    put(later_release / "installed.json", folder := home / "engines/scripted")
    (folder / "env").mkdir()
    found = installation("scripted")
    assert (found.build, found.folder) == (scenes.BUILD, folder / "env")
