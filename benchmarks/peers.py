"""The servers that infermux is measured beside. Each is installed once, and bound to loopback."""

import contextlib
import functools
import getpass
import grp
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from infermux.testing import wait_until
from tests import assets
from tests.assets import llama_cpp
from tests.support import config_file, free_port

KEY = "sk-benchmark"
CONTEXT = 8192
NAMES = ("a", "b")
PACKAGES = {
    "litellm": ["litellm[proxy]==1.108.*"],
    "sglang-router": ["sglang-router==0.3.2"],
}
PROGRAMS = {"ollama": "ollama=0.24=cpu*", "nginx": "nginx"}


class Running(NamedTuple):
    url: str
    process: psutil.Process
    # Seconds from its start until it answered.
    start_up: float

    def tree(self):
        return [self.process, *self.process.children(recursive=True)]


def installed(name):
    def make(folder):
        if name in PROGRAMS:
            assets.run(
                "micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", PROGRAMS[name]
            )
        else:
            assets.run(sys.executable, "-m", "venv", folder)
            assets.run(folder / "bin/pip", "install", *PACKAGES[name])

    return assets.cached(f"peer-{name}", make) / "bin"


@contextlib.contextmanager
def started(describe, *arguments, ready="/v1/models"):
    """Run the command and environment that `describe(folder, port, *arguments)` gives."""

    def answers():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return http.get(url + ready).status_code == 200

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        headers = {"authorization": f"Bearer {KEY}"}
        http = stack.enter_context(httpx.Client(headers=headers, trust_env=False))
        command, env = describe(folder, port, *arguments)
        log, began = stack.enter_context((folder / "log").open("wb")), time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {"DO_NOT_TRACK": "1"} | env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(process.wait)
        stack.callback(_end, process.pid)
        wait_until(answers, 300)
        yield Running(url, psutil.Process(process.pid), time.perf_counter() - began)


def _end(pid):
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _infermux(folder, port, models, **tables):
    config = config_file(folder, models, **tables)
    command = [sys.executable, "-m", "infermux", "serve", "--config", config, "--port", port]
    # An installed package has been compiled, and so has every peer.
    return command, {"INFERMUX_HOME": str(folder), "PYTHONDONTWRITEBYTECODE": ""}


def infermux_source(folder, port, source):
    return _infermux(folder, port, {NAMES[0]: {"source": source}})


def infermux_engine(folder, port, model, engine, options=None, settings=None):
    """With room for one model, and with the caches that a first load leaves but no snapshot."""
    llama_cpp.install_into(folder)
    size = 2**30 + 2 * model.stat().st_size
    variant = {"source": source_of(model), "engine": engine, "context": CONTEXT, "memory": size}
    models = dict.fromkeys(NAMES, variant | {"options": options or {}} | (settings or {}))
    (folder / "cache").mkdir()
    (folder / "cache/converted").symlink_to(assets.CACHE / "home/cache/converted")
    if engine == "openvino":
        (folder / "cache/openvino").symlink_to(_openvino_cache(model))
    return _infermux(folder, port, models, devices={"cpu": {"memory": size * 3 // 2}})


def source_of(model):
    """A converted model is named by its hub id, as users name it. That leads to the same file."""
    if model.parent.parent.name != "converted":
        return model
    name, _, precision = model.stem.rsplit("-", 2)
    return f"HuggingFaceTB/{name}:{precision}"


@functools.cache
def _openvino_cache(model):
    home = assets.CACHE / "home"
    flags = "--prompt-tokens", 8, "--output-tokens", 2, "--runs", 1
    with tempfile.TemporaryDirectory() as folder:
        config = config_file(
            Path(folder), {"m": {"source": source_of(model), "engine": "openvino"}}
        )
        command = sys.executable, "-m", "infermux", "bench", "m", "--config", config, *flags
        assets.run(*command, env={"INFERMUX_HOME": str(home)})
    return home / "cache/openvino"


def llama_server(folder, port, model, *flags):
    """The commit that infermux installs, compiled for this CPU."""
    (folder / "models").mkdir()
    for name in NAMES:
        (folder / f"models/{name}.gguf").symlink_to(model)
    command = [llama_cpp.native_server(), "--models-dir", folder / "models", "--models-max", 1]
    command += ["--host", "127.0.0.1", "--port", port, "--ctx-size", CONTEXT, "--offline", *flags]
    return command, {"LLAMA_CACHE": str(folder)}


def ollama_env(home, port):
    return {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
    }


def ollama(folder, port, model, settings):
    program = installed("ollama") / "ollama"

    def serve(_, port, home):
        return [program, "serve"], ollama_env(home, port) | settings

    def make(home):
        """Ollama would keep one file loaded under both names, so the second differs in a byte."""
        home.mkdir()
        weights = model.read_bytes()
        with started(serve, home) as server:
            for name, data in zip(
                NAMES, (weights, weights[:-1] + bytes([weights[-1] ^ 1])), strict=True
            ):
                (folder / "m.gguf").write_bytes(data)
                (folder / "Modelfile").write_text(f"FROM {folder / 'm.gguf'}\n")
                env = ollama_env(home, server.url.rpartition(":")[2])
                assets.run(program, "create", name, "-f", folder / "Modelfile", env=env)

    return serve(folder, port, assets.cached(f"peer-ollama-{model.stem}", make))


def stub(folder, port):
    return [sys.executable, Path(__file__).with_name("stub.py"), port], {}


def infermux_relay(folder, port, upstream):
    models = {"stub": {"source": f"{upstream}/v1", "slots": 2048}}
    return _infermux(folder, port, models, server={"api_keys": [KEY]})


def litellm(folder, port, upstream):
    params = {"model": "openai/stub", "api_base": f"{upstream}/v1", "api_key": "none"}
    # JSON is also YAML.
    config = {"model_list": [{"model_name": "stub", "litellm_params": params}]}
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [installed("litellm") / "litellm", "--config", folder / "config.yaml"]
    env = {"LITELLM_MASTER_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return [*command, "--host", "127.0.0.1", "--port", port], env | {"LITELLM_TELEMETRY": "False"}


def sglang_router(folder, port, upstream):
    command = [installed("sglang-router") / "python", "-m", "sglang_router.launch_router"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", upstream]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return [*command, "--policy", "round_robin"], {}


def nginx(folder, port, upstream):
    paths = " ".join(
        f"{kind}_temp_path {folder};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};
        daemon off; master_process off; pid {folder}/pid; events {{ worker_connections 4096; }}
        http {{
            {paths} access_log off; client_max_body_size 64m; client_body_buffer_size 1m;
            upstream engine {{ server {upstream.removeprefix("http://")}; keepalive 64; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://engine; proxy_http_version 1.1;
                    proxy_set_header Connection ""; proxy_buffering off;
                }}
            }}
        }}""")
    return [installed("nginx") / "nginx", "-e", "stderr", "-c", folder / "nginx.conf"], {}
