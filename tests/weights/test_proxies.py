"""Downloads through proxies. Every proxy and every server here is on loopback."""

import base64
import contextlib
import os
import select
import socket
import socketserver
import threading
import traceback
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import huggingface_hub
import pytest
from click.testing import CliRunner

from infermux.cli import cli
from infermux.cli.client import Client
from infermux.core.errors import ConfigError, DownloadFailed, InvalidModel
from infermux.weights.library import obtain
from infermux.weights.sources.proxies import client_for, proxy_for
from infermux.weights.sources.source import HubSource
from tests.support import free_port, http_server


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Sets variables, in an environment that has no proxy settings of its own."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    yield set_all
    huggingface_hub.close_session()


def socks_handshake(client):
    """The port that the client wants, its credentials, and the bytes to pass on."""

    def read(count):
        return client.recv(count, socket.MSG_WAITALL)

    login, method = None, read(read(2)[1])[0]
    client.sendall(bytes([5, method]))
    if method == 2:
        login = f"{read(read(2)[1]).decode()}:{read(read(1)[0]).decode()}"
        client.sendall(b"\1\0")
    read(4 if read(4)[3] == 1 else read(1)[0])
    port = int.from_bytes(read(2))
    client.sendall(b"\5\0\0\1" + bytes(6))
    return port, login, b""


def http_handshake(client):
    with client.makefile("rb", buffering=0) as file:
        method, url, version = file.readline().decode().split()
        head = b"".join(iter(file.readline, b"\r\n"))
    token = head.partition(b"Proxy-Authorization: Basic ")[2].partition(b"\r\n")[0]
    target = urlsplit(url)
    line = f"{method} {url.partition(target.netloc)[2]} {version}\r\n".encode()
    return target.port, base64.b64decode(token).decode() or None, line + head + b"\r\n"


@contextlib.contextmanager
def proxy_server(handshake):
    """A proxy that reaches only loopback, and notes each connection's port and credentials."""
    seen = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            port, login, first = handshake(self.request)
            seen.append((port, login))
            with socket.create_connection(("127.0.0.1", port)) as server:
                server.sendall(first)
                other = {server: self.request, self.request: server}
                with contextlib.suppress(ConnectionError):
                    while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                        other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{server.server_address[1]}", seen=seen)
        finally:
            server.shutdown()


def pulled():
    return obtain(HubSource("org/ggufs"), ["gguf"], fetch=True).path.name


@pytest.mark.parametrize(
    ("handshake", "variable", "value", "login"),
    [
        (socks_handshake, "ALL_PROXY", "socks5://{}", None),
        (socks_handshake, "all_proxy", "socks://{}/", None),
        (socks_handshake, "HTTP_PROXY", " SOCKS5H://me:p%40ss@{} ", "me:p@ss"),
        (http_handshake, "http_proxy", "{}", None),
        (http_handshake, "ALL_PROXY", "http://me:p@/s#s@{}/", "me:p@/s#s"),
    ],
)
def test_every_request_goes_through_the_proxy(hub, environment, handshake, variable, value, login):
    with proxy_server(handshake) as proxy:
        environment(**{variable: value.format(proxy.address)}, NO_PROXY="[::1], ::1, fd00::/8")
        assert pulled() == "m[1]-Q4_K_M.gguf"
    assert proxy.seen == [(urlsplit(hub.url).port, login)] * len(hub.requests)


@pytest.mark.parametrize("scheme", ["socks5", "socks4"])
def test_a_proxy_that_would_not_be_used_does_no_harm(hub, environment, scheme):
    unused = f"{scheme}://127.0.0.1:{free_port()}"
    environment(ALL_PROXY=unused, HTTPS_PROXY=unused, NO_PROXY="localhost, 127.0.0.0/8")
    assert pulled() == "m[1]-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("entries", "url", "direct"),
    [
        ("a.test , *.example.com", "https://cdn.example.com", True),
        ("a.test .EXAMPLE.com", "https://example.com", True),
        ("example.com", "https://notexample.com", False),
        ("example.com:443", "https://example.com", True),
        ("example.com:8443", "https://example.com", False),
        ("http://example.com", "https://example.com", False),
        ("192.0.2.0/24", "http://192.0.2.7:81", True),
        ("192.0.2.0/30,::1", "http://192.0.2.7", False),
        ("192.0.2.*", "http://192.0.2.7", True),
        ("::1", "http://[::1]:81", True),
        ("[::1]", "http://[::1]:81", True),
        ("[::1]:82", "http://[::1]:81", False),
        ("2001:db8::/32", "http://[2001:db8::5]", True),
        ("<local>,*", "https://example.com", True),
        ("", "https://example.com", False),
    ],
)
def test_no_proxy(environment, entries, url, direct):
    environment(ALL_PROXY="proxy.test:1", NO_PROXY=entries)
    assert (proxy_for(url) is None) == direct


def test_the_proxy_of_a_scheme_wins_over_the_one_for_all(environment):
    environment(ALL_PROXY="socks4://all.test", HTTPS_PROXY="own.test:1")
    assert proxy_for("https://example.com") == ("HTTPS_PROXY", "http://own.test:1")


@pytest.mark.parametrize("value", ["socks4://me:{}@127.0.0.1:1", "http://me:{}", "me:{}@", "://{}"])
def test_an_unusable_proxy_is_named_without_its_password(hub, environment, value):
    environment(ALL_PROXY=value.format("hunter2"))
    for attempt in (pulled, lambda: client_for(hub.url)):
        with pytest.raises(ConfigError, match="The proxy in ALL_PROXY") as raised:
            attempt()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    done = CliRunner().invoke(cli, ["pull", "org/ggufs"])
    assert (done.exit_code, "The proxy in ALL_PROXY" in done.output) == (1, True), done.output
    assert hub.requests == []


def test_a_proxy_that_is_down_is_named(hub, environment):
    environment(ALL_PROXY=f"socks5://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(DownloadFailed, match="through the proxy in ALL_PROXY") as raised:
        pulled()
    assert "hunter2" not in str(raised.value)


def test_offline_mode_still_holds(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidModel, match="HF_HUB_OFFLINE"):
        pulled()
    assert hub.requests == []


def test_a_redirect_gets_the_proxy_of_its_own_host(environment):
    with (
        http_server(lambda request: request.answer(200, b"engine")) as store,
        http_server(lambda request: request.answer(302, headers={"location": store})) as front,
        proxy_server(socks_handshake) as proxy,
    ):
        environment(ALL_PROXY=f"socks://{proxy.address}/", NO_PROXY=urlsplit(front).netloc)
        with client_for(front, timeout=httpx.Timeout(None)) as client:
            assert client.get(front).content == b"engine"
        assert proxy.seen == [(urlsplit(store).port, None)]
        environment(ALL_PROXY=f"socks4://{proxy.address}")
        with client_for(front) as client, pytest.raises(ConfigError, match="ALL_PROXY"):
            client.get(front)


@pytest.mark.parametrize("scheme", ["http", "socks4"])
def test_commands_reach_the_gateway_directly(environment, scheme):
    environment(ALL_PROXY=f"{scheme}://127.0.0.1:{free_port()}", NO_PROXY="[::1]")
    with http_server(lambda request: request.answer(200, {"models": []})) as url:
        assert Client(url, None, None).call("models") == {"models": []}
