"""The files in deploy/, each against its validator. No image is built and no unit is started."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infermux.config.load import load_config
from infermux.config.schema import Server
from tests.assets import ROOT, programs, run
from tests.deploy.support import DEPLOY
from tests.support import error_of, infermux, serving, text_of

CONFIGS = sorted((DEPLOY / "config").glob("*.toml"))
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S))


def test_keys_are_private_distinct_and_never_replaced(deploy, keys):
    assert (deploy / ".env").stat().st_mode & 0o077 == 0
    assert len({key for key in keys.values() if len(key) == 48}) == 4
    assert subprocess.run([deploy / "make-keys"], capture_output=True).returncode == 1
    assert all(key in (deploy / ".env").read_text() for key in keys.values())


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_an_example_config_is_valid_and_isolates_its_engines(path, keys, monkeypatch):
    done = infermux("check", "--config", path, env=keys)
    assert done.returncode == 0, done.stderr
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    for model in load_config(path).models.values():
        for variant in model.variants.values():
            assert variant.engine == "vllm" or variant.isolation == "process"


def test_the_cpu_config_serves_and_each_key_opens_only_its_own_door(keys):
    def use(name):
        gateway.http.headers["authorization"] = f"Bearer {keys[f'INFERMUX_{name}_KEY']}"

    with serving("--config", DEPLOY / "config/cpu.toml", env=keys) as (gateway, _):
        assert gateway.http.get("/ready").json() == {"status": "ready"}
        use("METRICS")
        assert gateway.metric("model_loaded") == 1
        error_of(gateway.chat(model="smol"), 403, "forbidden")
        use("API")
        assert text_of(gateway.chat(model="smol", max_tokens=4))
        error_of(gateway.http.get("/admin/ps"), 403, "forbidden")
        use("ADMIN")
        assert gateway.http.get("/admin/ps").is_success


@pytest.mark.parametrize("target", ["cpu", "intel", "cuda"])
def test_compose(target, deploy):
    files = ["compose.yaml", *[f"compose.{target}.yaml"] * (target != "cpu")]
    flags = [word for name in files for word in ("-f", name)]
    options = {"cwd": deploy, "env": {"RENDER_GID": "109"}}
    project = json.loads(run(programs.compose(), *flags, "config", "--format", "json", **options))
    gateway = project["services"]["infermux"]
    assert gateway["build"]["target"] == target
    assert re.findall(r"^USER (\S+)", STAGES[target], re.M)[-1] == "10001:10001"
    config = re.search(r"INFERMUX_CONFIG=/etc/infermux/(\S+)", STAGES[target])[1]
    needed = re.findall(r"\$\{(\w+)\}", (DEPLOY / "config" / config).read_text())
    assert all(gateway["environment"][name] for name in needed)
    for service in project["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


def test_the_dockerfile_copies_only_what_the_builder_is_sent():
    sent = re.findall(r"^!([^*\n]+?)(?:/\*.*)?$", (ROOT / ".dockerignore").read_text(), re.M)
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M)
    assert {name for line in copies for name in line.split()} == set(sent)
    assert all((ROOT / name).exists() for name in sent)


def test_systemd_for_one_user(tmp_path):
    program, environment = programs.systemd_analyze()
    text = (DEPLOY / "systemd/user/infermux.service").read_text()
    (unit := tmp_path / "infermux.service").write_text(
        text.replace("%h/.local/bin/infermux", sys.executable)
    )
    command = program, "verify", "--user", "--man=no", "--recursive-errors=no", unit
    environment |= {"XDG_RUNTIME_DIR": str(tmp_path)}
    checked = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_systemd(tmp_path):
    program, environment = programs.systemd_analyze()
    units = [shutil.copy(unit, tmp_path) for unit in DEPLOY.glob("systemd/*.service")]
    unit = tmp_path / "infermux.service"
    # It checks that the program exists.
    unit.write_text(unit.read_text().replace("/opt/infermux/bin/infermux", sys.executable))
    flags = "--man=no", "--recursive-errors=no"
    checked = subprocess.run(
        [program, "verify", *flags, *units], env=environment, capture_output=True, text=True
    )
    assert (checked.returncode, checked.stderr) == (0, "")
    report = run(program, "security", "--offline=true", unit, env=environment)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) < 2, report
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit.read_text())[1]) > Server().drain_timeout
