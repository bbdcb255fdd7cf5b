"""add, rm, show, logs and disk."""

import json
import subprocess
import sys

import pytest
import tomli
from click.testing import CliRunner

from infermux.cli import cli
from infermux.cli.logs import new_lines
from infermux.core.errors import InfermuxError
from infermux.sdk import Capabilities
from infermux.testing import run_gateway
from infermux.weights.library import obtain
from infermux.weights.sources.source import HubSource
from tests.support import config_file, free_port, infermux, scripted, serving, write_gguf

CONFIG = """# My box.
[server]
port = {port}  # not the usual one

# The first.
[models.a]
source = "org/a"  # small

# The second.
[models.b]
source = "org/b"

# Limits come last.
[limits]
waiting = 5
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (file := tmp_path / "config.toml").write_text(CONFIG.format(port=free_port()))
    monkeypatch.setenv("INFERMUX_CONFIG", str(file))
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path / "home"))
    return file


def run(*arguments, **options):
    return (
        CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options).stdout
    )


def models_in(file):
    return tomli.loads(file.read_text("utf-8-sig"))["models"]


def comments(file):
    return [line for line in file.read_text("utf-8-sig").splitlines() if line.startswith("#")]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_add_and_rm_keep_comments_line_ends_permissions_and_links(config, newline):
    real = config.with_name("real.toml")
    real.write_text(config.read_text(), "utf-8-sig", newline=newline)
    real.chmod(0o640)
    config.unlink(), config.symlink_to(real)
    before = comments(real)
    run("add", "org/c:Q8_0", "--context", "8k"), run("add", "b", "--name", "p", "--system", "Hi.")
    run("rm", "A:latest")
    assert models_in(real) == {
        "b": {"source": "org/b"},
        "c:Q8_0": {"source": "org/c:Q8_0", "context": "8k"},
        "p": {"from": "b", "system": "Hi."},
    }
    assert "p, a preset of b" in run("show", "p")
    run("rm", "b")
    assert models_in(real)["p"] == {"source": "org/b", "system": "Hi."}
    assert (comments(real), real.stat().st_mode & 0o777) == (before, 0o640)
    assert f"# not the usual one{newline}".encode() in real.read_bytes()
    assert config.is_symlink()


def test_inline_tables_and_a_config_that_is_not_there_yet(config):
    config_file(config.parent, {"a": {"source": "org/a"}}, server={"port": free_port()})
    run("add", "org/b"), run("rm", "a")
    assert models_in(config) == {"b": {"source": "org/b"}}
    config.unlink()
    with pytest.MonkeyPatch.context() as patch:
        # Skip the reload, which would call whatever listens on the default port.
        patch.setattr("infermux.cli.models._reload", str)
        run("add", "org/c")
    assert models_in(config) == {"c": {"source": "org/c"}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "org/a"], "already has 'a'"),
        (["add", "missing.gguf"], "not a model of the config's"),
        (["add", "org/c", "--engine", "lamacpp"], "Did you mean 'llamacpp'"),
        (["add", "a", "--name", "p", "--context", "8k"], "a preset shares"),
        (["rm", "c"], "no model named 'c'"),
    ],
)
def test_a_refused_edit_changes_nothing(config, arguments, message):
    before = config.read_bytes()
    with pytest.raises(InfermuxError, match=message):
        run(*arguments)
    assert config.read_bytes() == before


@pytest.mark.slow
def test_a_running_gateway_has_the_change_when_the_command_ends(config):
    port = tomli.loads(config.read_text())["server"]["port"]
    with serving("--port", port) as (gateway, _):
        assert "has taken" in run("add", "a", "--name", "p")
        assert gateway.http.get("/v1/models/p").status_code == 200
        run("rm", "p")
        assert gateway.http.get("/v1/models/p").status_code == 404
        assert run("logs").count("The config was reloaded.") >= 2


@pytest.fixture
def shelf(config, hub, monkeypatch):
    """`a` was fetched by infermux, `b` by another program, and `own` is the user's file."""

    async def accept(engine, variant):
        return Capabilities()

    monkeypatch.setattr("infermux_plugins.openvino.OpenVinoEngine.inspect", accept)
    monkeypatch.setattr("infermux_plugins.llamacpp.LlamaCppEngine.inspect", accept)
    files = {"own": write_gguf(config.with_name("own.gguf"))}
    for count, name in enumerate("ba", 1):
        write_gguf(hub.root / f"org/{name}/m.gguf", tensors=count)
        files[name] = obtain(HubSource(f"org/{name}"), ["gguf"], fetch=True).path.resolve()
        if name == "b":
            config.with_name("home").joinpath("state/fetched.json").unlink()
    run("add", files["own"])
    return files


def present(files):
    return {name for name, file in files.items() if file.exists()}


@pytest.mark.parametrize(("answer", "deleted"), [("", False), ("n\n", False), ("y\n", True)])
def test_rm_asks_and_deletes_only_what_infermux_fetched(shelf, answer, deleted):
    run("add", "org/a", "--name", "twin")
    assert "Delete" not in run("rm", "twin", input="y\n")
    run("rm", "b", "--yes"), run("rm", "own", "--yes")
    assert "Delete them?" in run("rm", "a", input=answer)
    assert present(shelf) == {"b", "own", *["a"] * (not deleted)}


def test_disk_lists_and_prunes(shelf):
    listed = json.loads(run("disk", "--json"))["files"]
    assert {(f["kind"], *f["used_by"]) for f in listed if f["used_by"]} == {
        ("fetched", "a"),
        ("yours", "b"),
        ("yours", "own"),
    }
    assert "Nothing" in run("disk", "--prune", "--yes")
    run("rm", "a", "--keep-weights"), run("rm", "b")
    assert "would free" in run("disk")
    run("disk", "--prune", "--yes")
    assert present(shelf) == {"b", "own"}


def test_a_file_that_two_commits_share_is_listed_once_and_deleted_whole(shelf, hub):
    (hub.root / "org/a/README.md").write_text("Better words.")
    hub.commit("Edit the model card")
    newer = obtain(HubSource("org/a", revision=hub.commits[0][0]), ["gguf"], fetch=True).path
    snapshots = newer.parents[1]
    assert len(list(snapshots.rglob("m.gguf"))) == 2
    fetched = [f for f in json.loads(run("disk", "--json"))["files"] if f["kind"] == "fetched"]
    sizes = [(f["size"], f["used_by"]) for f in fetched if f["path"].endswith(".gguf")]
    is_linked = newer.is_symlink()
    assert sizes[0] == (newer.stat().st_size, ["a"])
    # Without links, as on Windows, the hub's cache really holds two copies.
    assert len(sizes) == (1 if is_linked else 2)
    run("rm", "a", "--yes")
    run("disk", "--prune", "--yes")
    assert not [file for file in snapshots.rglob("*") if file.name == "m.gguf"]
    assert present(shelf) == {"b", "own"}


def test_ollamas_pull_fetches_a_hub_id_and_adds_it(shelf, hub, config):
    write_gguf(hub.root / "org/c/c-Q8_0.gguf", tensors=3)
    with run_gateway(config) as gateway:
        lines = gateway.http.post("/api/pull", json={"model": "hf.co/org/c:Q8_0"}).text.splitlines()
        *_, progress, last = map(json.loads, lines)
        assert (progress["completed"], last) == (progress["total"], {"status": "success"})
        assert gateway.http.post("/api/show", json={"model": "hf.co/org/c:Q8_0"}).is_success
        failed = gateway.http.post("/api/pull", json={"model": "org/none"}).text.splitlines()
    assert "no such repository" in json.loads(failed[-1])["error"]
    assert list(models_in(config)) == ["a", "b", "own", "hf.co/org/c:Q8_0"]


def test_new_lines_of_a_log_that_forgets_its_oldest():
    assert new_lines([], [*"ab"]) == [*"ab"]
    assert new_lines([*"abc"], [*"bcde"]) == [*"de"]
    assert new_lines([*"abc"], [*"abc"]) == []
    assert "unseen" in new_lines([*"abc"], [*"xy"])[0]


@pytest.mark.slow
def test_logs_follows_and_chat_reads_a_pipe():
    with scripted(["Hi."]) as (gateway, engine):
        command = [sys.executable, "-m", "infermux", "logs", "m", "-f", "--url", gateway.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
            try:
                infermux("chat", "Sum up.", "--url", gateway.url, input="one\ntwo\n")
                assert "m/scripted loaded" in following.stdout.readline()
                gateway.http.post("/admin/unload", json={"model": "m"})
                assert "m/scripted was unloaded" in following.stdout.readline()
            finally:
                following.kill()
    assert engine.requests[0].messages[0].parts[0].text == "Sum up.\n\none\ntwo"


@pytest.mark.slow
def test_a_shell_completes_commands():
    env = {"_INFERMUX_COMPLETE": "bash_complete", "COMP_WORDS": "infermux di", "COMP_CWORD": "1"}
    assert infermux(env=env).stdout.split() == ["plain,disk"]


def test_weights_that_only_a_command_names_are_kept(shelf, config):
    folder = (shelf["a"].parents[1] / "snapshots").as_posix()
    command = (
        f'\n[models.c]\nengine = "command"\noptions.command = ["true", "{{port}}", "{folder}"]\n'
    )
    config.write_text(config.read_text() + command)
    run("rm", "a", "--yes"), run("disk", "--prune", "--yes")
    assert "a" in present(shelf)


def test_a_gateway_with_another_config_is_not_taken_for_this_ones(shelf, config):
    with run_gateway({}) as gateway:
        port = tomli.loads(config.read_text())["server"]["port"]
        config.write_text(config.read_text().replace(str(port), gateway.url.rpartition(":")[2]))
        assert "serves no config file" in run("add", "org/c")
        with pytest.raises(InfermuxError, match="No weights were deleted"):
            run("rm", "a", "--yes")
    assert "a" in present(shelf)


@pytest.mark.parametrize("fate", ["kept", "broken", "deleted while it runs", "deleted"])
def test_pruning_spares_what_another_config_served_here_uses(shelf, config, tmp_path, fate):
    (folder := tmp_path / "other").mkdir()
    other = config_file(folder, {"theirs": {"source": "org/a"}})
    (tool := config.with_name("home") / "cache/converters/export-1").mkdir(parents=True)
    run("rm", "a", "--keep-weights")
    with serving("--config", other) as (_, process):
        if fate != "deleted while it runs":
            process.kill()
            process.wait()
        if fate == "broken":
            other.write_text("not TOML")
        elif fate != "kept":
            other.unlink()
        run("disk", "--prune", "--yes")
    assert ("a" in present(shelf), tool.exists()) == (fate != "deleted", False)
