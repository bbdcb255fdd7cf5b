"""The supervisor, through the `command` engine and a server that misbehaves."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from infermux.system import OS
from infermux.testing import run_gateway, wait_until
from tests.support import (
    alive,
    appending,
    config_file,
    error_of,
    instances,
    launcher,
    serving,
    text_of,
)

TOY = [sys.executable, str(Path(__file__).parents[1] / "servers/toy.py")]
KILLED = "exited with status" if OS == "windows" else "SIGKILL"


def toy(*flags, options=None, **more):
    command = [*TOY, *(flags if "--socket" in flags else ("--port", "{port}", *flags))]
    options = {"command": command, "stop_timeout": "200ms"} | (options or {})
    return {"engine": "command", "memory": "100MiB", "options": options, **more}


def serve(variant):
    return run_gateway({"models": {"m": variant}})


def facts(gateway, text="Hello.", **fields):
    return json.loads(text_of(gateway.chat(text, **fields)))


def tree(found):
    pids = [found["pid"], *found["workers"]]
    assert len(pids) == 3
    assert all(map(alive, pids))
    return pids


def test_a_server_gets_a_private_place_and_none_of_our_secrets(monkeypatch):
    for name in ("HF_TOKEN", "API_KEY", "AWS_SECRET_ACCESS_KEY", "INFERMUX_API_KEY"):
        monkeypatch.setenv(name, "hunter2")
    variant = toy("--socket", "{socket}", '{"a": {"b": 1}}', "{context}", context=512)
    with serve(variant | {"env": {"KEY": "{key}", "COUNT": 2}}) as gateway:
        found = facts(gateway, "$(id) {key} --flag", model="M")
        folder = Path(found["cwd"])
        assert folder.stat().st_mode & 0o777 == 0o700
        assert os.getpgid(found["pid"]) == found["pid"]
    assert found["argv"] == ["--socket", f"{folder}/server.sock", '{"a": {"b": 1}}', "512"]
    assert found["authorization"] == f"Bearer {found['env']['KEY']}"
    assert (found["env"]["COUNT"], found["env"]["DO_NOT_TRACK"]) == ("2", "1")
    assert "hunter2" not in json.dumps(found)
    assert not folder.exists()


@pytest.mark.slow
def test_memory_is_released_only_when_the_whole_tree_is_gone():
    models = {name: toy("--stubborn") for name in "ab"}
    with run_gateway({"models": models, "devices": {"cpu": {"memory": "150MiB"}}}) as gateway:
        first = tree(facts(gateway, model="a"))
        second = tree(facts(gateway, model="b"))
        assert not any(map(alive, first))
    assert not any(map(alive, second))


@pytest.mark.parametrize("victim", ["server", "reaper"])
@pytest.mark.slow
def test_a_killed_engine_gives_an_error_event_and_then_a_fresh_one(victim):
    with serve(toy("--stubborn")) as gateway:
        with gateway.stream("stall") as chunks:
            next(chunks)
            old = tree(json.loads(next(chunks)["choices"][0]["delta"]["content"]))
            psutil.Process(old[0] if victim == "server" else psutil.Process(old[0]).ppid()).kill()
            *keep_alives, last = chunks
        assert [chunk for chunk in keep_alives if chunk["choices"][0]["delta"]] == []
        assert last["error"]["code"] == "engine_failed"
        assert KILLED in last["error"]["message"] or victim == "reaper"
        assert facts(gateway)["pid"] != old[0]
        assert not any(map(alive, old))
        assert gateway.metric("model_unloads_total", reason="died") == 1


def test_a_server_killed_just_before_a_request_is_started_again_for_it():
    with serve(toy()) as gateway:
        psutil.Process(old := facts(gateway)["pid"]).kill()
        assert facts(gateway)["pid"] != old


@pytest.mark.slow
def test_nothing_outlives_a_gateway_that_is_killed(tmp_path):
    stop = appending(tmp_path / "stopped", "{name}")
    variant = toy("--stubborn", "{name}", options={"stop_command": stop})
    with serving("--config", config_file(tmp_path, {"m": variant})) as (gateway, process):
        found = facts(gateway)
        left = {*tree(found), *(p.pid for p in psutil.Process(process.pid).children(True))}
        process.kill()
    wait_until(lambda: not any(map(alive, left)))
    assert (tmp_path / "stopped").read_text().strip() == found["argv"][-1]
    assert not Path(found["cwd"]).exists()


@pytest.mark.slow
def test_a_server_that_looks_healthy_but_fails_everything_is_replaced():
    with serve(toy()) as gateway:
        old = facts(gateway)["pid"]
        for text in ("break", "Hello."):
            assert "out of order" in error_of(gateway.chat(text), 502, "engine_failed")
        assert facts(gateway)["pid"] != old


@pytest.mark.slow
def test_a_server_that_hangs_is_ended():
    with serve(toy(hang_timeout="300ms")) as gateway:
        old = facts(gateway)["pid"]
        assert "no output for 0.3 s" in error_of(gateway.chat("hang"), 502, "engine_failed")
        wait_until(lambda: not alive(old))


def test_a_failed_start_shows_the_log_without_the_key_and_backs_off(tmp_path):
    starts = tmp_path / "starts"
    variant = toy("--fail", "no such \x1b[31mweights", "{key}")
    variant["options"]["stop_command"] = appending(starts)
    with serve(variant) as gateway:
        messages = [error_of(gateway.chat(), 502, "engine_failed") for _ in range(6)]
        assert not instances(gateway)
    assert "exited with status 1" in messages[0]
    assert "[key] | no such weights" in messages[0]
    assert len(starts.read_text()) < len(messages)


def test_a_start_that_runs_out_of_memory_is_tried_once_more(tmp_path):
    variant = toy("--fail", "CUDA out of memory")
    variant["options"]["stop_command"] = appending(tmp_path / "starts")
    with serve(variant) as gateway:
        assert "Lower `context`" in error_of(gateway.chat(), 502, "engine_failed")
    assert (tmp_path / "starts").read_text() == "\n\n"


@pytest.mark.slow
def test_a_server_that_is_never_ready_is_stopped():
    before = psutil.Process().children(True)
    with serve(toy("--never-ready", options={"start_timeout": "1s"})) as gateway:
        assert "start_timeout" in error_of(gateway.chat(), 502, "engine_failed")
        assert set(psutil.Process().children(True)) <= set(before)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-server", "{port}"], "not a program"),
        ([*TOY, "--port", "{prot}"], "Did you mean 'port'"),
        (TOY, "where the server is to listen"),
    ],
)
def test_a_wrong_command_is_explained(command, words):
    with serve(toy(options={"command": command})) as gateway:
        assert words in error_of(gateway.chat(), 400, "invalid_model")


def test_a_command_may_be_one_line_that_starts_at_the_config(tmp_path):
    launcher(tmp_path / "my server", *TOY)
    variant = toy(options={"command": '"./my server" --port {port} $HOME', "args": ["-n", 3]})
    with run_gateway(config_file(tmp_path, {"m": variant})) as gateway:
        assert facts(gateway)["argv"][2:] == ["$HOME", "-n", "3"]
