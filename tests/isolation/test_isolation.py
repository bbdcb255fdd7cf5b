"""In-process engines in a child process, and loads that take the gateway down."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from infermux.core.errors import ConfigError
from infermux.system import OS
from infermux.system.processes import venv_program
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.servers import native, slow_caller
from tests.servers.raw import raw_variant
from tests.support import alive, config_file, error_of, serving, text_of

ISOLATED = {"engine": "native", "isolation": "process"}
# Once Python has written the stack, Windows' C runtime ends the process.
CRASHED = "status 3" if OS == "windows" else "SIGSEGV"


@pytest.mark.downloads
class TestOpenVino(EngineConformance):
    @classmethod
    def variant(cls):
        return {
            "engine": "openvino",
            "source": assets.SMOL,
            "context": 1024,
            "isolation": "process",
        }


def pid_of(gateway, **fields):
    return int(text_of(gateway.chat(max_tokens=1, **fields)))


@pytest.mark.slow
def test_a_segfault_leaves_other_models_streaming():
    models = {"frail": ISOLATED, "apart": ISOLATED, "within": {"engine": "native"}}
    with (
        run_gateway({"models": models}, [native]) as gateway,
        gateway.stream("endless", model="apart") as apart,
        gateway.stream("endless", model="within") as within,
    ):
        old = pid_of(gateway, model="frail")
        with gateway.stream("crash", model="frail") as chunks:
            *_, last = chunks
        assert CRASHED in last["error"]["message"]
        assert pid_of(gateway, model="frail") not in (old, os.getpid())
        assert gateway.metric("requests_running") == 2
        for stream in (apart, within):
            assert all("choices" in next(stream) for _ in range(200))


@pytest.mark.slow
def test_a_hang_costs_only_that_request():
    with run_gateway({"models": {"m": ISOLATED | {"hang_timeout": "2s"}}}, [native]) as gateway:
        old = pid_of(gateway)
        assert "no output for 2 s" in error_of(gateway.chat("hang"), 502, "engine_failed")
        wait_until(lambda: not alive(old))


@pytest.mark.slow
def test_a_long_tool_call_is_not_a_hang(tmp_path):
    variant = raw_variant(tmp_path, "{{ messages[-1].content }}{{ tools | length }}", 1024)
    variant |= {"parser": "gemma4", "isolation": "process", "hang_timeout": "2s"}
    tools = [{"type": "function", "function": {"name": "save"}}]
    with run_gateway({"models": {"m": variant}}, [slow_caller]) as gateway:
        reply = gateway.chat(tools=tools).raise_for_status().json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"note": slow_caller.NOTE}


@pytest.mark.slow
def test_a_crash_while_loading_is_an_error_with_its_stack(tmp_path):
    variant = ISOLATED | {"options": {"crash_if": str(tmp_path)}}
    with run_gateway({"models": {"m": variant}}, [native]) as gateway:
        message = error_of(gateway.chat(), 502, "engine_failed")
    assert CRASHED in message
    assert "Segmentation fault" in message


@pytest.mark.slow
def test_another_python_with_its_own_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    python = venv_program(Path("other"), "python")
    models = {
        "m": {"engine": "native", "python": python, "env": {"GREETING": "hello"}},
        "lost": {"engine": "native", "python": "nowhere/python"},
    }
    with run_gateway(config_file(tmp_path, models), [native]) as gateway:
        pid, greeting = text_of(gateway.chat("env", model="m")).split()
        assert greeting == "hello"
        child = psutil.Process(int(pid))
        # On Windows, an environment's Python starts the real one.
        assert (child.parent() if OS == "windows" else child).cmdline()[0] == str(tmp_path / python)
        assert "`python`" in error_of(gateway.chat(model="lost"), 400, "invalid_model")


def test_an_engine_that_cannot_be_imported_is_a_config_error():
    config = {"models": {"m": {"engine": "scripted", "isolation": "process"}}}
    with pytest.raises(ConfigError, match="isolation"), run_gateway(config, [ScriptedEngine()]):
        pass


@pytest.mark.slow
def test_a_load_that_crashed_the_gateway_is_isolated_after_a_restart(tmp_path):
    (info := tmp_path / "native-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: native\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[infermux]\nnative = tests.servers.native\n")
    (fault := tmp_path / "fault").touch()
    models = {
        "frail": {"engine": "native", "preload": True, "options": {"crash_if": fault}},
        "sound": {"engine": "native"},
    }
    arguments = "--config", str(config_file(tmp_path, models))
    env = {"INFERMUX_HOME": str(tmp_path), "PYTHONPATH": f"{tmp_path}{os.pathsep}{assets.ROOT}"}
    command = [sys.executable, "-m", "infermux", "serve", "--port", "0", *arguments]
    crashed = subprocess.run(command, env=os.environ | env, timeout=120, check=False)
    assert crashed.returncode == (3 if OS == "windows" else -signal.SIGSEGV)
    for _ in range(2):
        with serving(*arguments, env=env) as (gateway, process):
            assert gateway.http.get("/ready").json()["failed"] == {"frail": "engine_failed"}
            assert pid_of(gateway, model="sound") == process.pid
    fault.unlink()
    for in_process in (False, True):
        with serving(*arguments, env=env) as (gateway, process):
            assert (pid_of(gateway, model="frail") == process.pid) == in_process
