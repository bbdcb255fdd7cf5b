"""What a release stored opens whole."""

import contextlib
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tomli
from msgspec import defstruct

from infermux.config.load import parse_config
from infermux.control_plane.served_configs import other_configs
from infermux.core.builds import installation
from infermux.core.errors import ConfigError
from infermux.fleet import shortfalls
from infermux.fleet.measurements import variant_key
from infermux.sdk import MemoryEstimate, Variant, read_header, read_metadata
from infermux.testing import ScriptedEngine, run_gateway
from infermux.weights.sources.fetched import fetched_files
from infermux.weights.sources.revisions import commits_in_use
from infermux.weights.sources.source import HubSource
from tests.api.test_stored_responses import texts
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


def settings(table, path=()):
    """Each value in a config, with the keys and the list indices that lead to it."""
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        has_tables = isinstance(value, list) and any(isinstance(one, dict) for one in value)
        if (value and isinstance(value, dict)) or has_tables:
            yield from settings(value, (*path, key))
        else:
            yield (*path, key), value


def test_the_config_has_every_key(release):
    paths = [path for path, _ in settings(tomli.loads((release / "config.toml").read_text()))]

    def is_set(key):
        words = key.split(".")
        # A model's own keys are those of a variant, so either place will do.
        places = words, [*words[:2], *words[4:]], [*words[:2], "variants", "*", *words[2:]]
        return any(
            len(path) >= len(place)
            and all(a in ("*", b) for a, b in zip(place, path, strict=False))
            for place in (places if words[0] == "models" else places[:1])
            for path in paths
            if place[2:] or words[0] != "models"
        )

    keys = json.loads((release / "config_keys.json").read_text())
    assert [key for key in keys if not is_set(key)] == []


def test_no_key_of_the_config_is_ignored(release, monkeypatch):
    """A key that is accepted but no longer read would pass `check`."""
    monkeypatch.setenv("ATTIC", "http://attic.example")
    text = (release / "config.toml").read_text()

    def parsed(without=None):
        table = whole = tomli.loads(text)
        if without:
            for key in without[:-1]:
                table = table[key]
            del table[without[-1]]
        with contextlib.suppress(ConfigError):
            return parse_config(whole, base=release)

    complete = parsed()
    assert complete
    paths = [path for path, _ in settings(tomli.loads(text))]
    at_their_defaults = {("version",), ("remotes", "attic", "engine"), ("search", "provider")}
    assert {path for path in paths if parsed(without=path) == complete} <= at_their_defaults


def test_the_built_in_engines_find_their_measurements(release):
    keys = json.loads((release / "variant_keys.json").read_text())
    is_v1 = json.loads((release / "measurements.json").read_text())["version"] == 1
    found = {name: scenes.default_variant_key(name) for name in keys}
    assert {name: key.v1 if is_v1 else key.current for name, key in found.items()} == keys


def test_a_key_outlasts_a_renamed_class_and_a_new_option():
    def key(class_name, fields, **options):
        engine = type(class_name, (ScriptedEngine,), {})()
        variant = Variant(model="m", name="v", options=defstruct("Options", fields)(**options))
        spec = SimpleNamespace(engine=engine.name, slots=4, memory=MemoryEstimate())
        return variant_key(variant, engine, spec).current

    batch, added = ("batch", int, 512), ("added", bool, False)
    assert key("Old", [batch], batch=8) == key("New", [batch, added], batch=8)
    assert key("Old", [batch], batch=8) != key("Old", [batch])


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
    assert shortfalls.Shortfalls().caps(scenes.VARIANT_KEY, [scenes.CARD]) == {"cuda:0": 20 * GIB}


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


def test_version_1_of_a_sources_commits(home):
    (home / "state/revisions").mkdir(parents=True)
    stored = {"version": 1, "commits": {"org/tiny": ["a" * 40]}}
    (home / "state/revisions/9d28e13784736558cbefd38163de36a5.json").write_text(json.dumps(stored))
    assert commits_in_use(HubSource("org/tiny", "Q8_0")) == ["a" * 40]


def test_stored_responses_and_usage(release_with_database, home, monkeypatch):
    put(release_with_database / "state.sqlite", home / "state/database")
    shutil.copytree(release_with_database / "cache-secret", home / "state/cache-secret")
    # Responses expire.
    monkeypatch.setattr("infermux.api.dialects.responses.store.KEPT_DAYS", 10**5)
    earlier = (release_with_database / "response-id.txt").read_text()
    with scenes.with_a_key() as (gateway, engine):
        asked = {"params": {"since": "2020-01"}, "headers": {"authorization": "Bearer a"}}
        (row,) = gateway.http.get("/admin/usage", **asked).json()["rows"]
        body = {"input": "Two.", "previous_response_id": earlier}
        gateway.http.post("/v1/responses", json=body).raise_for_status()
    tokens = [row[f"{kind}_tokens"] for kind in ("input", "cached", "output", "reasoning")]
    assert (row["key"], row["requests"], tokens, row["cost"]) == ("api_keys[0]", 1, [6, 2, 4, 1], 1)
    assert texts(engine.requests[0]) == ["One.", "Hi.", "Two."]


def test_the_record_of_a_served_config(release_with_database, home, monkeypatch):
    put(release_with_database / "served.json", home / "state/served")
    monkeypatch.chdir(home)
    (home / "served.toml").write_text("not TOML")
    (config,) = other_configs(None)
    sources = [one.source for model in config.models.values() for one in model.variants.values()]
    assert sources == ["org/tiny:Q8_0"]
