import json
import shlex
import socket
import subprocess

import pytest

from infermux.system.files import link
from tests import assets
from tests.support import config_file, infermux, serving, text_of


@pytest.mark.downloads
def test_a_source_is_served_with_no_config_and_the_printed_curl_line_works(tmp_path):
    """A file with no suffix, as Ollama stores them, and a name that a shell must not read."""
    source = tmp_path / "it's $(smol)"
    link(source, assets.smol_gguf())
    (tmp_path / "config.toml").write_text("never read")
    with serving(source, cwd=tmp_path) as (gateway, process):
        curl = next(line for line in process.stdout if line.startswith("curl "))
        _, url, _, _, _, body = shlex.split(curl)
        reply = gateway.http.post(url, json=json.loads(body) | {"temperature": 0, "max_tokens": 12})
    assert "Paris" in text_of(reply)
    assert reply.json()["model"] == source.name


@pytest.mark.slow
def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = infermux("serve", "--port", port, "./unread.gguf")
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: Port {port} on 127.0.0.1 is already in use.")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--config", "missing.toml"], "missing.toml: No such file"),
        (["--config", "bad.toml"], "bad.toml: server.prot: unknown key. Did you mean 'port'?"),
        (["--port", "0", "./missing.gguf"], "no file or folder"),
        (["--port", "eighty"], "--port"),
        (["ftp://host"], "http or https"),
    ],
)
@pytest.mark.slow
def test_usage_and_config_errors_exit_2(tmp_path, arguments, says):
    (tmp_path / "bad.toml").write_text("server.prot = 1")
    done = infermux("serve", *arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert says in done.stderr


@pytest.mark.downloads
def test_the_ready_message_lists_only_models_that_work(tmp_path):
    models = {
        "broken": {"source": "./missing.gguf"},
        "later": {"source": "org/not-fetched"},
        "embedder": {"source": assets.MINILM, "preload": True},
    }
    config = config_file(tmp_path, models)
    with serving("--config", config, stderr=subprocess.PIPE) as (gateway, process):
        working, untried, dashboard, _, curl = (next(process.stdout) for _ in range(5))
        assert dashboard.split() == ["dashboard:", f"{gateway.url}/ui"]
        assert (working.split(), untried.split()) == (
            ["models:", "embedder"],
            ["untried:", "later"],
        )
        assert next(line for line in process.stderr if "error: " in line).startswith(
            "error: broken"
        )
        _, url, *_, body = shlex.split(curl)
        assert gateway.http.post(url, content=body).json()["data"][0]["embedding"]
