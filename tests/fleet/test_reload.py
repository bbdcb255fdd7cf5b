"""Editing the config of a running gateway."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.fleet.measurements import Measurements, VariantKey
from infermux.scheduling.state import ScheduledVariant
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.support import error_of, free_port, infermux, serving, text_of

KEPT = '[models.kept]\nengine = "scripted"\n'
CHANGED = '[models.changed]\nengine = "scripted"\nslots = 1\n'


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(KEPT + CHANGED)
    return path


def listed(gateway):
    return [model["id"] for model in gateway.http.get("/v1/models").json()["data"]]


@pytest.mark.slow
def test_an_edit_drops_no_request_and_keeps_unchanged_models(config):
    gate = threading.Event()
    engine = ScriptedEngine(lambda request: ["ok", gate] if request.model == "changed" else ["ok"])
    with run_gateway(config, [engine]) as gateway, ThreadPoolExecutor(3) as pool:
        text_of(gateway.chat(model="kept"))
        replies = [pool.submit(gateway.chat, model="changed") for _ in range(3)]
        wait_until(lambda: engine.active and gateway.metric("requests_waiting") == 2)
        live = 'aliases = ["also"]\npinned = true\ndefaults.top_k = 7\n'
        added = '[models.added]\nengine = "scripted"\npreload = true\n'
        config.write_text(KEPT + live + CHANGED + "context = 99\n" + added)
        wait_until(lambda: len(engine.loaded) == 3)
        gate.set()
        assert [text_of(reply.result()) for reply in replies] == ["ok"] * 3
        wait_until(lambda: gateway.metric("model_unloads_total", reason="config") == 1)
        text_of(gateway.chat(model="changed")), text_of(gateway.chat(model="also"))
        assert engine.requests[-1].sampling.top_k == 7
        assert [(variant.model, placement.context) for variant, placement in engine.loads] == [
            ("kept", 4096),
            ("changed", 4096),
            ("added", 4096),
            ("changed", 99),
        ]


@pytest.mark.parametrize(
    "broken",
    [
        "[models",
        KEPT + "slot = 1",
        '[models.x]\nengine = "no"',
        None,
        "",
        KEPT + 'chat_template = "~nobody-here/t"',
    ],
)
def test_a_broken_edit_is_reported_and_the_old_config_stays(config, broken):
    with run_gateway(config, [ScriptedEngine()]) as gateway:
        config.unlink() if broken is None else config.write_text(broken)
        assert str(config) in error_of(gateway.http.post("/admin/reload"), 400, "invalid_config")
        assert gateway.http.get("/admin/models").json()["config_error"]
        assert text_of(gateway.chat(model="changed"))
        config.write_text(KEPT)
        assert gateway.http.post("/admin/reload").json()["config_error"] is None
        assert listed(gateway) == ["kept"]


@pytest.mark.slow
def test_sighup_reloads_what_the_watch_cannot_see(config):
    template = config.with_name("t.jinja")
    template.write_text("{{ messages }}")
    config.write_text('models.m = { source = "./m.gguf", chat_template = "t.jinja" }')
    with serving("--config", config) as (gateway, process):
        template.unlink()
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: gateway.http.get("/admin/models").json()["config_error"])
        assert listed(gateway) == ["m"]


@pytest.mark.slow
def test_commands_with_no_gateway_running(config):
    models = 'models.m = { source = "./missing.gguf" }'
    config.write_text(f"server.port = {free_port()}\n{models}")
    checked = infermux("check", "--config", config)
    assert (checked.returncode, "warning: m/default: There is no file" in checked.stdout) == (
        0,
        True,
    )
    assert "\ncpu " in infermux("devices", "--config", config).stdout
    assert "no file or folder" in infermux("explain", "m", "--config", config).stdout
    refused = infermux("ps", "--config", config)
    assert (refused.returncode, "Start `infermux serve`" in refused.stderr) == (1, True)
    config.write_text("modls = 1")
    assert infermux("check", "--config", config).returncode == 2


@pytest.mark.parametrize(
    ("stored", "recalled", "kept"),
    [
        ('{"version":1,"sizes":{"key":{"cpu":5}}}', {"cpu": 5}, False),
        ('{"version":3,"other":[]}', {}, True),
        ('{"version":1,"siz', {}, False),
    ],
)
def test_stored_measurements(tmp_path, monkeypatch, stored, recalled, kept):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    (path := tmp_path / "state/measurements.json").parent.mkdir()
    path.write_text(stored)
    Measurements().put(VariantKey("new", ""), {"cuda": 1})
    assert Measurements().get(VariantKey("renamed", "key")) == recalled
    assert (path.read_text() == stored) == kept


def test_inserting_a_variant_keeps_the_one_that_is_loaded(config):
    variant = '[[models.m.variants]]\nengine = "scripted"\n'
    config.write_text(variant)
    engine = ScriptedEngine()
    with run_gateway(config, [engine]) as gateway:
        text_of(gateway.chat())
        config.write_text(variant + 'devices = "cpu"\nmemory = "900TiB"\n' + variant)
        gateway.http.post("/admin/reload").raise_for_status()
        assert gateway.chat().headers["x-infermux-variant"] == "scripted-2"
        assert len(engine.loads) == 1


@pytest.mark.slow
def test_commands_find_the_gateway_while_its_config_is_wrong(config):
    with run_gateway(config, [ScriptedEngine()]) as gateway:
        config.write_text(f"server.port = {gateway.url.rpartition(':')[2]}\nmodls = 1")
        assert infermux("ps", "--config", config).returncode == 0


@pytest.mark.slow
def test_a_variant_that_has_left_the_config_is_freed(config):
    def remembered():
        gc.collect()
        return sum(
            type(o) is ScheduledVariant and o.name == "edited/scripted" for o in gc.get_objects()
        )

    with run_gateway(config, [ScriptedEngine()]) as gateway:
        for context in range(2000, 2005):
            config.write_text(f'[models.edited]\nengine = "scripted"\ncontext = {context}\n')
            gateway.http.post("/admin/reload")
            text_of(gateway.chat())
        wait_until(lambda: remembered() == 1)
