"""What only Windows can show: real models, processes, consoles and files there."""

import json
import os
import shutil
import subprocess
import sys
import winreg
from pathlib import Path

import psutil
import pytest

from infermux.system import files, win32
from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.api.support import ok
from tests.runtime.test_supervisor import TOY, facts, toy
from tests.support import (
    QUESTION,
    alive,
    config_file,
    error_of,
    infermux,
    instances,
    launcher,
    picture,
    scripted,
    serving,
    text_of,
)

RUN = r"Software\Microsoft\Windows\CurrentVersion\Run"
AWKWARD = ['say "hi" & echo x', "*.cmd", "$PATH", "a^b|c>d", "C:\\a b\\", "", "!x!", "Привет"]


@pytest.fixture(autouse=True)
def as_users_have_it(monkeypatch):
    monkeypatch.delenv("PYTHONUTF8", raising=False)


def answers(gateway, model):
    return "Paris" in text_of(gateway.chat(QUESTION, model=model, temperature=0, max_tokens=12))


@pytest.mark.downloads
def test_smollm_answers_swaps_reloads_and_does_not_outlive_the_gateway(tmp_path):
    (folder := tmp_path / "мои модели 模型").mkdir()
    source = shutil.copy(assets.smol_gguf(), folder / "smol.gguf")
    smol = {"engine": "openvino", "context": 1024, "memory": "700MiB"}
    models = {"hub": smol | {"source": assets.SMOL}, "file": smol | {"source": source}}
    budget = {"devices": {"cpu": {"memory": "1GiB"}}}
    long = "Say this again. " + "The tide came in over the flats. " * 40
    with serving("--config", config_file(folder, models, **budget)) as (gateway, process):
        assert answers(gateway, "hub")
        text_of(gateway.chat(long, model="hub", max_tokens=1))
        assert (answers(gateway, "file"), list(instances(gateway))) == (True, ["file"])
        usage = ok(gateway.chat(long, model="hub", max_tokens=1))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 200

        config = config_file(folder, {"apart": models["hub"] | {"isolation": "process"}}, **budget)
        # As Notepad saves it.
        config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
        wait_until(lambda: gateway.http.get("/v1/models/apart").is_success)
        assert answers(gateway, "apart")
        text_of(gateway.chat("Once more. " + long, model="apart", max_tokens=1))
        ok(gateway.http.post("/admin/unload", json={"model": "apart"}))
        usage = ok(gateway.chat("Once more. " + long, model="apart", max_tokens=1))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 200
        children = [child.pid for child in psutil.Process(process.pid).children(True)]
        assert len(children) >= 2
        process.kill()
    wait_until(lambda: not any(map(alive, children)))


# It has a console of its own, where it presses a key once a line comes.
PRESS = """
import ctypes, signal, subprocess, sys
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, lambda *_: None)
gateway = subprocess.Popen([sys.executable, "-m", "infermux", *sys.argv[2:]], stdin=-3, stdout=1)
input()
assert ctypes.windll.kernel32.GenerateConsoleCtrlEvent(int(sys.argv[1]), 0)
sys.exit(gateway.wait())
"""


@pytest.mark.parametrize("key", [0, 1], ids=["Ctrl+C", "Ctrl+Break"])
def test_a_key_lets_replies_finish(tmp_path, key):
    config = config_file(tmp_path, {"m": toy()})
    with serving(
        *("--config", config),
        command=(sys.executable, "-c", PRESS, str(key)),
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        creationflags=subprocess.CREATE_NO_WINDOW,
    ) as (gateway, process):
        server = facts(gateway)
        with gateway.stream("wait") as chunks:
            print(file=process.stdin, flush=True)
            assert any("Finishing" in line for line in process.stderr)
            Path(server["cwd"], "go on").touch()
            assert list(chunks)[-1]["choices"][0]["finish_reason"] == "stop"
        assert (process.wait(), alive(server["pid"])) == (0, False)


@pytest.mark.parametrize("words", [AWKWARD, ["5%", "C:"]], ids=["awkward", "a percent sign"])
@pytest.mark.parametrize("through", ["itself", "a batch file"])
def test_a_servers_arguments_arrive_as_they_were_written(tmp_path, through, words):
    launcher(tmp_path / "a b" / "server", *TOY)
    start = TOY if through == "itself" else [str(tmp_path / "a b" / "server.cmd")]
    line = subprocess.list2cmdline([*start, "--port", "{port}", *words]).replace(
        " --port", "\n --port"
    )
    with run_gateway({"models": {"m": toy(options={"command": line})}}) as gateway:
        assert facts(gateway)["argv"][2:] == words


def test_launch_starts_a_shim_from_the_path_and_not_the_working_folder(tmp_path):
    shown = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    (script := tmp_path / "agent.py").write_text(shown)
    launcher(tmp_path / "npm" / "codex", sys.executable, script)
    (tmp_path / "codex.cmd").write_text("@echo planted\n")
    path = {"PATH": f"{tmp_path / 'npm'};{os.environ['PATH']}"}
    with scripted(["Hi."]) as (gateway, _):
        done = infermux(
            "launch", "codex", "--url", gateway.url, "--", *AWKWARD, env=path, cwd=tmp_path
        )
    arguments = json.loads(done.stdout)
    assert (done.returncode, arguments[1], arguments[-len(AWKWARD) :]) == (7, 'model="m"', AWKWARD)


def test_output_to_a_pipe_is_whole():
    with scripted(["Привет 模型 😀"]) as (gateway, _):
        done = infermux("chat", "--url", gateway.url, "Hi", encoding="utf-8", input="")
    assert done.stdout.strip() == "Привет 模型 😀"


def test_local_media_is_found_in_any_case_and_nothing_else_is(tmp_path):
    (folder := tmp_path / "Мои фото").mkdir()
    for file in (folder / "a.png", tmp_path / "b.png"):
        file.write_bytes(picture())

    def send(link):
        part = {"type": "image_url", "image_url": {"url": link}}
        return gateway.chat(messages=[{"role": "user", "content": [part]}])

    with scripted(config={"media": {"allowed_local_paths": [str(folder)]}}) as (gateway, _):
        ok(send(Path(str(folder / "a.png").upper()).as_uri()))
        for name in ("../b.png", "a.png:stream", "NUL", "a.png."):
            error_of(send(f"{folder.as_uri()}/{name}"), 400, "media_not_allowed")


def test_a_file_is_replaced_once_its_reader_has_gone(tmp_path, monkeypatch):
    (old := tmp_path / "old").write_text("old")
    (new := tmp_path / "new").write_text("new")
    with old.open() as reader:
        monkeypatch.setattr(files.time, "sleep", lambda _: reader.close())
        files.replace(new, old)
        assert reader.closed
    assert old.read_text() == "new"


def test_a_private_folder_is_not_for_everyone(tmp_path):
    everyone = bytes.fromhex("010100000000000100000000")
    (usual := tmp_path / "usual").mkdir()
    files.make_private(private := tmp_path / "private")
    (private / "file").write_text("ours")
    assert everyone not in win32.access_list(private) != win32.access_list(usual)


def test_devices_and_engines():
    with run_gateway({}) as gateway:
        report = ok(gateway.http.get("/admin/devices"))
        engines = {e["name"]: e for e in ok(gateway.http.get("/admin/engines"))["engines"]}
    cpu = report["devices"][0]["device"]
    assert (cpu["memory"], report["probe_errors"]) == (psutil.virtual_memory().total, {})
    assert cpu["cores"] > 0
    assert engines["openvino"]["devices"][0] == "cpu"
    assert "WSL2" in engines["vllm"]["unavailable"]
    assert "WSL2" in infermux("engines", "install", "vllm").stderr


@pytest.mark.downloads
def test_init_finds_ollamas_and_lm_studios_models(tmp_path):
    (studio := tmp_path / ".lmstudio/models/org/studio").mkdir(parents=True)
    files.link(studio / "studio.gguf", assets.smol_gguf())
    store, digest = tmp_path / ".ollama/models", "sha256:" + "a" * 64
    for name in ("blobs", "manifests/registry.ollama.ai/library/llama"):
        (store / name).mkdir(parents=True)
    files.link(store / "blobs" / digest.replace(":", "-"), assets.smol_gguf())
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]
    (store / name / "latest").write_text(json.dumps({"layers": layers}))
    home = {"USERPROFILE": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    infermux("init", "--output", config := tmp_path / "config.toml", env=home)
    with run_gateway(config) as gateway:
        assert {"llama", "studio"} <= {
            m["id"] for m in gateway.http.get("/v1/models").json()["data"]
        }
        assert answers(gateway, "llama")


@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="it would change the user's own login")
def test_starting_at_login(tmp_path):
    script, config = assets.ROOT / "deploy/windows/start-at-login.cmd", config_file(tmp_path, {})
    (tmp_path / "infermux.exe").touch()
    env = os.environ | {"PATH": f"{tmp_path};{os.environ['PATH']}"}

    def entry(argument):
        subprocess.run([script, argument], env=env, check=True, capture_output=True)
        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN) as key:
            return winreg.QueryValueEx(key, "infermux")[0]

    assert f'serve --config "{config}"' in entry(config)
    with pytest.raises(FileNotFoundError):
        entry("off")
