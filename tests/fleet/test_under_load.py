"""The gateway's own upkeep, when descriptors, memory or its files let it down."""

import asyncio
import contextlib
import errno
import os
import socket
import sys

import httpx
import psutil
import pytest

from infermux.catalog.catalog import Catalog
from infermux.core.json_store import JsonStore
from infermux.fleet.fleet import Fleet
from infermux.request_path.demands import likely_tokens
from infermux.sdk import Device, Message, Request, Snapshots, Text, Weights
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.api.support import COUNT, ok, post
from tests.servers import native
from tests.support import config_file, echo_server, infermux, instances, scripted, serving, text_of

MIB = 2**20
HELLO = Request(messages=(Message("user", (Text("Hello."),)),))
OFTEN = {"server": {"probe_interval": "20ms"}}


@pytest.mark.slow
def test_surplus_connections_are_refused_and_nothing_is_unloaded(tmp_path):
    config = config_file(
        tmp_path, {"m": echo_server() | {"pinned": True, "preload": True}}, **OFTEN
    )
    limited = ("sh", "-c", 'ulimit -Sn 70; ulimit -Hn 128; exec "$@"', "sh", sys.executable)
    with (
        serving("--config", config, command=(*limited, "-m", "infermux")) as (gateway, process),
        contextlib.ExitStack() as stack,
    ):
        assert psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE) == (128, 128)
        assert instances(gateway)["m"]["pinned"]
        address = "127.0.0.1", httpx.URL(gateway.url).port
        flood = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(300)]
        assert b"file descriptors for only 32 connections" in flood[40].recv(4096)
        ok(gateway.http.post("/admin/reload"))
        assert instances(gateway)["m"]["state"] == "ready"
        assert gateway.metric("model_unloads_total") == 0


@pytest.mark.parametrize("fault", ["raises", "is blind"])
def test_a_probe_that_has_no_descriptors_takes_no_device_away(monkeypatch, fault):
    probe, calls = ScriptedProbe(Device(id="cuda:0", memory=2**30)), []

    def starved():
        calls.append(None)
        if fault == "raises":
            raise OSError(errno.EMFILE, "Too many open files")
        return []

    config = OFTEN | {"models": {"m": {"engine": "scripted"}}}
    plugins = [ScriptedEngine(device_kinds=("cuda",)), probe]
    with run_gateway(config, plugins, installed=False) as gateway:
        text_of(gateway.chat())
        monkeypatch.setattr("infermux.system.descriptors.scarce", lambda: fault != "raises")
        monkeypatch.setattr(probe, "probe", starved)
        wait_until(lambda: len(calls) > 3)
        assert instances(gateway)["m"]["state"] == "ready"


def test_a_chore_that_raises_runs_again(monkeypatch):
    calls = []

    async def failing(fleet):
        calls.append(None)
        raise RuntimeError("once more")

    with scripted(config=OFTEN) as (gateway, _):
        monkeypatch.setattr(Fleet, "probe", failing)
        wait_until(lambda: len(calls) > 2)
        assert text_of(gateway.chat())


def test_an_edit_during_start_up_is_applied(tmp_path, monkeypatch):
    config, configure = config_file(tmp_path, {"m": {"engine": "scripted"}}), Catalog.configure

    def edited_meanwhile(*arguments, **options):
        monkeypatch.undo()
        config_file(tmp_path, {"edited": {"engine": "scripted"}})
        configure(*arguments, **options)

    monkeypatch.setattr(Catalog, "configure", edited_meanwhile)
    with run_gateway(config, [ScriptedEngine()]) as gateway:
        wait_until(lambda: gateway.chat(model="edited").is_success)


@pytest.mark.slow
def test_an_empty_config_gets_a_warning(tmp_path):
    (config := tmp_path / "config.toml").touch()
    assert "warning: it has no models" in infermux("check", "--config", config).stdout


def test_a_deeply_nested_store_is_set_aside(tmp_path):
    (file := tmp_path / "measurements.json").write_text('{"a":' * 100_000 + "1" + "}" * 100_000)
    store = JsonStore(file, 1, "variants", int)
    assert (store.entries, store.put("key", 7)) == ({}, True)
    assert JsonStore(file, 1, "variants", int).entries == {"key": 7}


@pytest.mark.slow
def test_an_isolated_engine_counts_tokens_in_a_child(monkeypatch):
    """This one's count is the id of the process that made it."""
    monkeypatch.setattr("infermux.fleet.fleet.INSPECT_SECONDS", 300)
    models = {"m": {"engine": "native", "isolation": "process"}}
    with run_gateway({"models": models}, [native]) as gateway:
        assert ok(post(gateway, COUNT))["input_tokens"] not in (os.getpid(), likely_tokens(HELLO))
        assert not instances(gateway)
        child = int(text_of(gateway.chat()).split()[0])
        assert ok(post(gateway, COUNT))["input_tokens"] == child != os.getpid()


def test_snapshots_in_memory_give_way_to_a_model(tmp_path):
    (file := tmp_path / "weights").touch()
    weights = Weights(format="gguf", path=file, files=(file,))
    sizes = {"small": "10MiB", "large": "75MiB"}
    config = {
        "models": {name: {"engine": "scripted", "memory": size} for name, size in sizes.items()},
        "devices": {"cpu": {"memory": "100MiB"}},
    }
    engine, stores = ScriptedEngine(), [Snapshots(), Snapshots()]
    with run_gateway(config, [engine]) as gateway:
        text_of(gateway.chat(model="small"))
        for store in stores:
            saved = store.for_model(weights, (), engine.loads[0][1].snapshots)
            for first in range(8):
                saved.save([first] * 200, 0, 10 * MIB, len)
        assert [store.held() // MIB for store in stores] == [80, 10]
        text_of(gateway.chat(model="large"))
        assert (len(instances(gateway)), sum(store.held() for store in stores)) == (2, 10 * MIB)


def test_explain_waits_for_an_inspection_that_a_listing_would_not(monkeypatch):
    class Slow(ScriptedEngine):
        async def inspect(self, variant):
            await asyncio.sleep(0.3)
            return self.capabilities

    monkeypatch.setattr("infermux.fleet.fleet.INSPECT_SECONDS", 0)
    with run_gateway({"models": {"m": {"engine": "scripted"}}}, [Slow()]) as gateway:
        plan = gateway.http.post("/admin/explain", json={"model": "m"}).json()
    assert (plan["action"], plan["devices"]) == ("load", ["cpu"])
