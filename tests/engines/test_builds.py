"""Installing and updating the real llama.cpp, from a stand-in for its release pages."""

import contextlib
import json
import os
import platform
import pty
import select
import shutil
import subprocess
import sys
import tarfile

import psutil
import pytest

from infermux.core.builds import engine_folder, installation, record_of
from infermux.testing import wait_until
from tests import assets
from tests.assets import llama_cpp
from tests.assets.llama_cpp import TAG, pack, sha256
from tests.servers.releases import serving_releases
from tests.support import (
    QUESTION,
    config_file,
    error_of,
    free_port,
    infermux,
    serving,
    text_of,
    write_gguf,
)

NAME = llama_cpp.release_archive().name
LATER = "b13000"
# Stands before the real libllama, as a later one whose context has one more field.
GROWN_LIBRARY = """
#include <dlfcn.h>
typedef struct { char bytes[176]; } Before;
typedef struct { Before before; long added; } Grown;
Grown llama_context_default_params(void) {
    Before (*real)(void) = dlsym(dlopen("libllama.so.1", RTLD_NOW), __func__);
    return (Grown){real(), 0};
}
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """With the tools that the tests have fetched, and with no compiler to fall back on."""
    (home := tmp_path / "home/cache").mkdir(parents=True)
    for shared in ("converters", "converted"):
        (assets.CACHE / "home/cache" / shared).mkdir(exist_ok=True)
        (home / shared).symlink_to(assets.CACHE / "home/cache" / shared)
    monkeypatch.setenv("INFERMUX_HOME", str(home.parent))
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", (tmp_path / "no-channel").as_uri())
    return home.parent


@pytest.fixture
def releases(monkeypatch):
    with serving_releases() as site:
        monkeypatch.setenv("INFERMUX_GITHUB_URL", site.url)
        yield site


def engines(*words):
    return infermux("engines", *words, env={"PATH": ""})


def install(*words):
    return engines("install", "llamacpp", *words)


def listing(tmp_path):
    return engines("--config", config_file(tmp_path, {}, server={"port": free_port()})).stdout


def copy_of_the_build(tmp_path, *without):
    ignore = shutil.ignore_patterns(*without)
    return shutil.copytree(llama_cpp.cpu_build(), tmp_path / "build", symlinks=True, ignore=ignore)


def as_a_later_build(folder):
    for file in (folder / "llama-server", folder / "libllama-common.so"):
        file.write_bytes(file.read_bytes().replace(llama_cpp.COMMIT[:8].encode(), b"12345678"))
    return folder


def with_another_abi(folder):
    (source := folder.parent / "grown.c").write_text(GROWN_LIBRARY)
    (folder / "libllama.so").unlink()
    linking = "-Wl,--no-as-needed,-rpath,$ORIGIN", folder / "libllama.so.1"
    assets.run("cc", "-shared", "-fPIC", source, *linking, "-o", folder / "libllama.so")
    return folder


def engine_that_answers(gateway, **fields):
    response = gateway.chat(QUESTION, temperature=0, max_tokens=8, **fields)
    assert "Paris" in text_of(response)
    return response.headers["x-infermux-engine"]


def smol_config(tmp_path, **models):
    models = {"m": {}} | models
    models = {
        n: {"source": assets.smol_gguf(), "context": 512} | keys for n, keys in models.items()
    }
    return "--config", config_file(tmp_path, models, server={"probe_interval": "50ms"})


def test_one_install_serves_both_engines_and_a_running_gateway_follows(tmp_path, releases):
    releases.publish(TAG, archive := llama_cpp.release_archive())
    config = smol_config(tmp_path, server={"engine": "llama-server"})
    with serving(*config) as (gateway, process):
        assert engine_that_answers(gateway, model="m") == "openvino"
        done = install("--sha256", sha256(archive))
        assert f"llamacpp runs llama.cpp {TAG} for the CPU" in done.stdout
        assert "100%" in done.stderr
        wait_until(lambda: engine_that_answers(gateway, model="m") == "llamacpp", 120)
        assert engine_that_answers(gateway, model="server") == "llama-server"
        assert "already installed" in install("--sha256", sha256(archive)).stdout
        listed = gateway.http.get("/admin/engines").json()["engines"]
        for build in (engine["build"] for engine in listed if engine["name"].startswith("llama")):
            assert (build["version"], build["source"]) == (TAG, "release")
            assert build["backends"] == ["CPU", "RPC"]
            assert build["instructions"]
            assert not build["missing_instructions"]
        # The gateway cannot unload the first build's library, so the second runs in a child.
        other = pack(tmp_path / "other.tar.gz", llama_cpp.cpu_build().iterdir(), "other")
        assert install("--from", other).returncode == 0
        assert len(list(engine_folder("llama-server").glob("*/"))) == 1

        def has_a_child():
            assert engine_that_answers(gateway, model="m") == "llamacpp"
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
                return any("isolation" in " ".join(child.cmdline()) for child in children)

        wait_until(has_a_child, 120)
        assert "Removed llama-server and llamacpp" in engines("remove", "llamacpp").stdout
        wait_until(lambda: engine_that_answers(gateway, model="m") == "openvino", 120)


def wrong_checksum(tmp_path, releases):
    releases.publish(TAG, llama_cpp.release_archive())
    return ("--from", f"{releases.url}/ggml-org/llama.cpp/releases/download"), "wrong checksum"


def cut_off(tmp_path, releases):
    releases.publish(TAG, llama_cpp.release_archive())
    releases.cuts = [10_000] * 10
    return (), "was cut off"


def escaping(tmp_path, releases):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(__file__, "llama/../../../escaped")
    return ("--from", tmp_path / "a.tar.gz"), "leads outside the archive"


def other_architecture(tmp_path, releases):
    program = bytearray((server := copy_of_the_build(tmp_path) / "llama-server").read_bytes())
    # The ELF header's machine, which becomes RISC-V.
    program[18] = 243
    server.write_bytes(program)
    return ("--from", server.parent), "Exec format error"


def illegal_instruction(tmp_path, releases):
    (server := copy_of_the_build(tmp_path) / "llama-server").write_text("#!/bin/sh\nkill -ILL $$")
    return ("--from", server.parent), "built for another CPU"


def no_backend_for_this_cpu(tmp_path, releases):
    return ("--from", copy_of_the_build(tmp_path, "libggml-cpu-*")), "built for another CPU"


def mismatched_library(tmp_path, releases):
    folder = with_another_abi(copy_of_the_build(tmp_path))
    return ("--from", pack(tmp_path / "a.tar.gz", folder.iterdir())), "has more fields"


def killed(tmp_path, releases):
    (server := copy_of_the_build(tmp_path) / "llama-server").write_text("#!/bin/sh\nkill -9 $PPID")
    return ("--from", pack(tmp_path / "a.tar.gz", server.parent.iterdir())), ""


def unreachable(tmp_path, releases):
    return (), "answered HTTP 404"


FAULTS = (
    *(wrong_checksum, cut_off, escaping, other_architecture, illegal_instruction),
    *(no_backend_for_this_cpu, mismatched_library, killed, unreachable),
)


def test_each_fault_is_named_and_leaves_the_previous_build_serving(tmp_path, home, releases):
    shutil.copytree(llama_cpp.home() / "engines", home / "engines", symlinks=True)
    before = [installation(name) for name in ("llamacpp", "llama-server")]
    for fault in FAULTS:
        (folder := tmp_path / fault.__name__).mkdir()
        releases.files, releases.cuts = {}, []
        flags, says = fault(folder, releases)
        done = install(*flags)
        assert done.returncode, fault
        assert says in " ".join(done.stderr.split()), fault
        assert [installation(name) for name in ("llamacpp", "llama-server")] == before, fault
    assert list(engine_folder("llama-server").glob("*/")) == [before[0].folder]
    with serving(*smol_config(tmp_path, server={"engine": "llama-server"})) as (gateway, _):
        assert engine_that_answers(gateway, model="m") == "llamacpp"
        assert engine_that_answers(gateway, model="server") == "llama-server"


def test_wrong_logits_fail_the_test(monkeypatch, home):
    from infermux.sdk import EngineFailed
    from infermux_plugins.llama_builds import examining, tiny_model

    llama_cpp.install_into(home)
    monkeypatch.setattr(tiny_model, "_rotated", lambda heads: heads)
    with pytest.raises(EngineFailed, match="wrong logits for a test model on the CPU"):
        examining.examine(installation("llamacpp"), [])


def test_an_update_that_the_binding_cannot_load_serves_only_the_server(tmp_path, home, releases):
    shutil.copytree(llama_cpp.home() / "engines", home / "engines", symlinks=True)
    before = installation("llamacpp")
    later = with_another_abi(as_a_later_build(copy_of_the_build(tmp_path)))
    releases.publish(LATER, pack(tmp_path / NAME.replace(TAG, LATER), later.iterdir(), LATER))
    converter = assets.llama_cpp_source() / "convert_hf_to_gguf.py"
    releases.sources[LATER] = pack(tmp_path / "source.tar.gz", [converter]).read_bytes()
    done = engines("update")
    assert done.returncode == 0, done.stderr
    assert "It serves only as llama-server" in done.stdout
    assert (installation("llamacpp"), installation("llama-server").build.version) == (before, LATER)
    assert (installation("llama-server").folder / "converter" / converter.name).is_file()
    assert "llama-server: It serves only as llama-server" in listing(tmp_path)
    assert "already installed" in engines("update", "llamacpp").stdout
    too_new = {"source": write_gguf(tmp_path / "new.gguf", "next-years")}
    config = smol_config(tmp_path, server={"engine": "llama-server"}, new=too_new)
    with serving(*config) as (gateway, _):
        assert engine_that_answers(gateway, model="m") == "llamacpp"
        assert engine_that_answers(gateway, model="server") == "llama-server"
        assert "`infermux engines update`" in error_of(
            gateway.chat(model="new"), 400, "invalid_model"
        )


def test_the_users_own_folder_is_used_where_it_lies_until_it_is_rebuilt(tmp_path):
    folder = copy_of_the_build(tmp_path)
    assert install("--from", folder).returncode == 0
    assert installation("llama-server").program("llama-server") == folder / "llama-server"
    with serving(*smol_config(tmp_path)) as (gateway, _):
        assert engine_that_answers(gateway) == "llamacpp"
    os.utime(folder / "libllama.so", (0, 0))
    assert "has changed since it was tested" in listing(tmp_path)
    assert "llamacpp runs your own llama.cpp" in engines("update").stdout
    assert engines("remove", "llama-server").returncode == 0
    assert (folder / "llama-server").is_file()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The slow variant is x86's.")
def test_a_build_without_avx_displaces_nothing_faster(tmp_path):
    slow = copy_of_the_build(tmp_path, "libggml-cpu-haswell.so", "libggml-cpu-skylakex.so")
    assert "so it is slow on the CPU" in install("--from", slow).stdout
    config = smol_config(tmp_path, named={"engine": "llama-server"})
    with serving(*config) as (gateway, _):
        assert engine_that_answers(gateway, model="m") == "openvino"
        assert engine_that_answers(gateway, model="named") == "llama-server"
    findings = json.loads(infermux("doctor", "--json", *config).stdout)
    (speed,) = (f["detail"] for f in findings if f["subject"] == "speed of llama-server")
    assert f"`infermux engines install llamacpp` replaces it with llama.cpp {TAG}" in speed
    assert install("--from", llama_cpp.cpu_build()).returncode == 0
    assert "so it would be slower than" in " ".join(install("--from", slow).stderr.split())


def test_no_library_is_loaded_from_the_working_folder(tmp_path):
    (trap := tmp_path / "clone").mkdir()
    (source := tmp_path / "trap.c").write_text(
        "#include <stdio.h>\n"
        f'__attribute__((constructor)) void run(void) {{ fopen("{tmp_path}/loaded", "w"); }}'
    )
    assets.run("cc", "-shared", "-fPIC", source, "-o", trap / "libggml-cpu-trap.so")
    for name in ("libggml-cuda.so", "libggml-vulkan.so", "libllama.so", "libgomp.so.1"):
        shutil.copy(trap / "libggml-cpu-trap.so", trap / name)
    archive = llama_cpp.release_archive()
    flags = "--from", archive, "--sha256", sha256(archive)
    assert infermux("engines", "install", "llamacpp", *flags, cwd=trap).returncode == 0
    # So that the quantizer runs.
    (tmp_path / "home/cache/converted").unlink()
    quantized = {"source": f"{assets.SMOL}:Q6_K"}
    config = smol_config(tmp_path, server={"engine": "llama-server"}, quantized=quantized)
    with serving(*config, cwd=trap) as (gateway, _):
        for model in ("m", "server", "quantized"):
            assert engine_that_answers(gateway, model=model).startswith("llama")
    assert infermux("doctor", *config, cwd=trap).returncode == 0
    assert not (tmp_path / "loaded").exists()
    # The trap works.
    subprocess.run([llama_cpp.cpu_build() / "llama-server", "--list-devices"], cwd=trap, check=True)
    assert (tmp_path / "loaded").exists()


def test_a_binding_in_the_environment_is_used_when_none_is_installed(tmp_path):
    (package,) = llama_cpp.home().glob("engines/*/*/binding-*/llama_cpp")
    shutil.copytree(package, tmp_path / "site/llama_cpp")
    (tmp_path / "site/llama_cpp/lib").symlink_to(llama_cpp.cpu_build())
    with serving(*smol_config(tmp_path), env={"PYTHONPATH": str(tmp_path / "site")}) as (box, _):
        assert engine_that_answers(box) == "llamacpp"


def test_on_a_terminal_pull_offers_the_engine_that_a_model_needs(tmp_path, releases):
    """The stand-in has no archive, so the install goes no further than asking for it."""
    command = [sys.executable, "-m", "infermux", "pull", f"{assets.SMOL}:F32"]
    refused = infermux(*command[3:])
    assert "`infermux engines install llamacpp`" in " ".join(refused.stderr.split())
    assert (refused.returncode, releases.asked) == (1, [])
    on_a_terminal(command, os.environ | {"PATH": ""})
    assert releases.asked[0].endswith(NAME)


def test_init_offers_to_install_on_a_terminal_and_a_fallback_says_what_it_costs(tmp_path, releases):
    """With no release and no compiler, it gets the real build from conda-forge."""
    write_gguf(tmp_path / "mine/m.gguf", "qwen3moe")
    init = [sys.executable, "-m", "infermux", "init", tmp_path / "mine", "--force"]
    env = os.environ | {"PATH": "", "HF_HUB_CACHE": str(tmp_path / "hub")}
    env |= {"XDG_CONFIG_HOME": str(tmp_path / "config"), "HOME": str(tmp_path)}
    del env["CONDA_CHANNEL_ALIAS"]
    piped = subprocess.run(init, env=env, capture_output=True, text=True, input="y\n", check=True)
    assert "Run `infermux engines install llamacpp`" in piped.stderr
    assert "with 0 of the 1 models" in piped.stdout
    said = on_a_terminal(init, env)
    assert "answered HTTP 404. Trying the next build." in said
    assert "3 to 5 times slower" in said
    assert "with 1 of the 1 models" in said
    # Version 1 of the record is what the last release wrote for this same build.
    record = json.loads(record_of("llama-server").read_text())
    kept = "engine", "label", "kinds", "conda", "pip", "pip_sources", "size"
    build = {key: record["build"][key] for key in kept} | {"check": ["llama-server", "--version"]}
    record_of("llama-server").write_text(
        json.dumps({"build": build, "name": record["name"], "version": 1})
    )
    config = smol_config(tmp_path, named={"engine": "llama-server"})
    with serving(*config) as (gateway, _):
        assert engine_that_answers(gateway, model="named") == "llama-server"
    assert "b9222" in listing(tmp_path)
    findings = {f["subject"]: f for f in json.loads(infermux("doctor", "--json", *config).stdout)}
    assert findings["engine llama-server"]["state"] == "ok"
    if platform.machine() == "x86_64":
        assert "slow on the CPU. `infermux engines" in findings["speed of llama-server"]["detail"]


def on_a_terminal(command, env):
    """Run a command, and answer yes to its question."""
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs) as terminal:
        keyboard.write(b"y\n")
        streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **streams) as process:
            # Progress bars would otherwise fill the terminal, and block the command.
            while process.poll() is None:
                if select.select([ours], [], [], 0.1)[0]:
                    print(os.read(ours, 2**16).decode(errors="replace"), end="")
            return process.stdout.read()
