"""The getting-started page's commands as they are written, and `run` after each kind of install."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import pexpect
import psutil
import pytest

from tests import assets
from tests.assets import llama_cpp
from tests.cli.terminal import exit_status, on_terminal, unstyled
from tests.engines.test_install import from_git, from_wheel
from tests.servers.releases import serving_releases

PAGE = (assets.ROOT / "docs/getting-started.md").read_text()
# What each of the page's blocks must print. A small model's words vary, so few of them are checked.
PRINTS = (
    "Installed 1 executable: infermux",
    r"(?s)Added smollm3 to .*(4|[Ff]our)",
    "base_url: http://127.0.0.1:8080/v1",
    "Paris",
    r"smollm3 +default +llamacpp +ready",
    r"added \d+ packages",
    r"\w",
)
MARK = "INFERMUX_TEST_USER"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """A new user's variables. Only the hub's cache is shared with other tests."""
    folder = tmp_path_factory.mktemp("user")
    (folder / "bin").mkdir()
    (folder / "work").mkdir()
    (folder / "bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
    env = {
        MARK: str(folder),
        "PATH": os.pathsep.join(map(str, (folder / "bin", assets.node(), os.defpath))),
        "INFERMUX_HOME": str(folder / "home"),
        "XDG_CONFIG_HOME": str(folder / "config"),
        "PI_CODING_AGENT_DIR": str(folder / "pi"),
        "PI_OFFLINE": "1",
        "PI_TELEMETRY": "0",
        "npm_config_prefix": str(folder),
        "npm_config_audit": "false",
        "UV_PYTHON": os.path.realpath(sys.executable),
        "UV_TOOL_DIR": str(folder / "tools"),
        "UV_TOOL_BIN_DIR": str(folder / "bin"),
        "PIPX_HOME": str(folder / "pipx"),
        "PIPX_BIN_DIR": str(folder / "pipx/bin"),
        "PIPX_MAN_DIR": str(folder / "pipx/man"),
    }
    with serving_releases() as releases, contextlib.chdir(folder / "work"):
        releases.publish(llama_cpp.TAG, llama_cpp.release_archive())
        yield folder, env | {"INFERMUX_GITHUB_URL": releases.url}
    shutil.rmtree(folder)


def trust_the_stand_ins_archive(folder):
    """That archive was compiled here, so its checksum takes the published one's place."""
    archive = llama_cpp.release_archive()
    for pins in folder.rglob("site-packages/infermux_plugins/*/checksums.toml"):
        pins.unlink()
        pins.write_text(f'"{archive.name}" = "{llama_cpp.sha256(archive)}"')


def processes_of(folder):
    def is_theirs(process):
        words = " ".join(process.info["cmdline"] or ())
        return (process.info["environ"] or {}).get(MARK) == str(folder) or str(folder) in words

    return [one for one in psutil.process_iter(["cmdline", "environ"]) if is_theirs(one)]


def typed(line, env):
    return on_terminal("-ec", line, command=["/bin/bash"], env=env, seconds=3600)


def output_of(shell):
    """Press Enter at any offer to install an engine, and return all that was printed."""
    printed = ""
    while shell.expect([r"now\? \[Y/n\]", pexpect.EOF]) == 0:
        printed += shell.before + shell.after
        shell.sendline()
    printed = unstyled(printed + shell.before)
    print(printed)
    assert shell.wait() == 0
    return printed


def test_the_page_leads_from_a_git_url_to_a_coding_agent(user):
    folder, env = user
    blocks, url = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL), from_git(folder / "repository")
    with contextlib.ExitStack() as terminals:
        for block, wanted in zip(blocks, PRINTS, strict=True):
            shell = terminals.enter_context(typed(block.replace("git+URL", url), env))
            if block == "infermux serve\n":
                (gateway := shell).expect_exact(wanted)
                gateway.expect("curl .*\n")
                print(unstyled(wanted + gateway.before + gateway.after))
                continue
            assert re.search(wanted, output_of(shell)), block
            if "git+URL" in block:
                trust_the_stand_ins_archive(folder / "tools")
            if block.startswith("infermux run"):
                assert not processes_of(folder)
        requests = httpx.get("http://127.0.0.1:8080/admin/requests", trust_env=False).json()
        assert {request["outcome"] for request in requests} == {"ok"}
        # Only the agent's own prompt is this long.
        assert max(request["prompt"] for request in requests) > 1000
        gateway.sendintr()
        assert exit_status(gateway) == 0
    assert not processes_of(folder)


@pytest.fixture(scope="module")
def from_a_wheel(user):
    folder, env = user
    pipx = assets.from_pip("pipx-1", "pipx") / "pipx"
    assets.run(pipx, "install", from_wheel(folder / "wheel"), env=env)
    trust_the_stand_ins_archive(folder / "pipx")
    return folder / "pipx/bin/infermux"


@pytest.mark.parametrize("model", ["smollm3", f"https://huggingface.co/{assets.SMOLLM3}"])
def test_run_answers_after_pipx_and_leaves_no_process(user, from_a_wheel, model):
    folder, env = user
    with typed(f'{from_a_wheel} run {model} --no-think "What is 2+2?"', env) as shell:
        assert re.search(
            r"4|[Ff]our", output_of(shell).strip().rpartition("Loading")[2].partition("\n")[2]
        )
    assert not processes_of(folder)
