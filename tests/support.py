"""Helpers that several test modules share."""

import base64
import contextlib
import io
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import gguf
import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from infermux.sdk import Capabilities, Feature, Operation
from infermux.system import OS
from infermux.testing import RunningGateway, ScriptedEngine, run_gateway

EVERYTHING = Capabilities(
    operations=frozenset(get_args(Operation)),
    modalities=frozenset({"text", "image", "audio"}),
    features=frozenset(get_args(Feature)),
    context=4096,
)
_PORTS = itertools.cycle(range(300))
QUESTION = "What is the capital of France?"


@contextlib.contextmanager
def scripted(*script, config=None, variant=None, **options):
    """A gateway with one model, `m`, on a scripted engine."""
    engine = ScriptedEngine(*script, **{"capabilities": EVERYTHING} | options)
    models = {"m": {"engine": "scripted", **(variant or {})}}
    with run_gateway({"models": models, **(config or {})}, [engine]) as gateway:
        yield gateway, engine


def picture(colour="red", size=(64, 48)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def image_part(colour="red", size=(64, 48)):
    url = "data:image/png;base64," + base64.b64encode(picture(colour, size)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def tone(pitch=440, seconds=1.0):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        phase = np.arange(int(16_000 * seconds)) * (2 * np.pi * pitch / 16_000)
        sound.writeframes((np.sin(phase) * 8000).astype("<i2").tobytes())
    return file.getvalue()


def audio_part(pitch=440, seconds=1.0):
    data = base64.b64encode(tone(pitch, seconds)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error_of(response, status, code):
    assert (response.status_code, response.json().get("error", {}).get("code")) == (status, code), (
        response.text
    )
    assert "Traceback" not in response.text
    return response.json()["error"]["message"]


def openai_client(gateway, key="unused"):
    # It takes a second, and isolated engines import this module.
    import openai

    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)


def raw_post(gateway, body, path="/v1/chat/completions"):
    """A socket that has sent a request. Closing it is a disconnect."""
    data, url = json.dumps(body).encode(), urlsplit(gateway.url)
    connection = socket.create_connection((url.hostname, url.port))
    head = f"POST {path} HTTP/1.1\r\nhost: {url.netloc}\r\ncontent-length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def config_file(folder, models, **tables):
    def written(value):
        if isinstance(value, dict):
            return (
                "{" + ", ".join(f"{json.dumps(k)} = {written(v)}" for k, v in value.items()) + "}"
            )
        if isinstance(value, list):
            return f"[{', '.join(map(written, value))}]"
        return json.dumps(value, default=str)

    lines = (f"{key} = {written(value)}\n" for key, value in {"models": models, **tables}.items())
    (folder / "config.toml").write_text("".join(lines))
    return folder / "config.toml"


def echo_server(port="{port}"):
    """A model whose server is tests/servers/echo.py."""
    command = [sys.executable, str(Path(__file__).parent / "servers/echo.py"), str(port)]
    options = {"command": command, "ready_path": "none"}
    return {"engine": "command", "memory": "50MiB", "options": options}


def launcher(path, *command):
    """Make a program at `path` that runs a command, with its own arguments after it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    words = list(map(str, command))
    if OS == "windows":
        Path(f"{path}.cmd").write_text(f"@{subprocess.list2cmdline(words)} %*\n")
    else:
        path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        path.chmod(0o700)


def appending(file, line=""):
    """A command that adds a line to a file."""
    code = "import sys; print(sys.argv[2], file=open(sys.argv[1], 'a'), flush=True)"
    return [sys.executable, "-c", code, str(file), line]


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def instances(gateway):
    return {i["model"]: i for i in gateway.http.get("/admin/ps").json()["instances"]}


def free_port():
    """One that neither the system nor another worker hands out while a test leaves it closed."""
    first = 20_000 + 300 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = first + next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def http_server(handle, port=0):
    """A loopback server whose every request goes to `handle(request_handler)`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", headers=()):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"content-length": len(body)} | dict(headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_GET(self):
            handle(self)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def infermux(*arguments, **options):
    """Run the command to its end."""
    command = [sys.executable, "-m", "infermux", *map(str, arguments)]
    environment = os.environ | options.pop("env", {})
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=environment, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.contextmanager
def serving(*arguments, command=(sys.executable, "-m", "infermux"), env=None, **options):
    """`infermux serve` in a process of its own, once it has said that it is ready."""
    with subprocess.Popen(
        [*command, "serve", "--port", "0", *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        **options,
    ) as process:
        try:
            url = next((m[1] for s in process.stdout if (m := re.search(r"(http\S+)/v1", s))), None)
            assert url, f"the gateway exited with {process.wait()}"
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
                yield RunningGateway(url, http), process
        finally:
            process.kill()


class OfficialClient:
    """The openai package against a real model. Mix it into a conformance class."""

    @pytest.fixture
    def client(self, gateway):
        with openai_client(gateway) as client:
            yield client

    def test_openai_chat(self, client):
        messages = [{"role": "user", "content": QUESTION}]
        request = {"model": "subject", "messages": messages, "temperature": 0, "max_tokens": 7}
        whole = client.chat.completions.create(**request)
        assert "Paris" in whole.choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == whole.choices[0].message.content

    @pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
    def test_openai_completions(self, client):
        request = {"model": "subject", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 3}
        assert client.completions.create(**request).choices[0].text == " 5,"
        chunks = client.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == " 5,"


def write_gguf(path, architecture="llama", tensors=1, context=2048, **fields):
    """A well-formed GGUF that holds no real model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(context)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for index in range(tensors):
        writer.add_tensor(f"blk.{index}.weight", np.ones((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
