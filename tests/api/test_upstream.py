"""/upstream, in front of a real process."""

import http.client
import json
import socket
import sys
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from infermux.sdk import UNIX_SOCKETS
from infermux.testing import run_gateway, wait_until
from tests.support import alive, echo_server, error_of, free_port, instances, scripted

pytestmark = pytest.mark.slow
ADMIN, USER = {"x-api-key": "root"}, {"authorization": "Bearer user"}


@pytest.fixture(scope="module")
def gateway():
    models = {"org/echo": echo_server(), "open": echo_server() | {"open_upstream": True}}
    keys = ["user", {"key": "narrow", "models": ["x"]}, {"key": "slow", "requests_per_minute": 1}]
    server = {"api_keys": keys, "admin_keys": ["root"]}
    with run_gateway({"models": models, "server": server, "limits": {"body": 1000}}) as running:
        running.http.headers.update(ADMIN)
        yield running


def as_written(gateway, path, headers=ADMIN):
    """httpx would tidy the path."""
    connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        found = response.status, response.read()
    connection.close()
    return found


def socket_at(gateway, path, headers=ADMIN, **options):
    url = gateway.url.replace("http", "ws") + path
    return connect(url, additional_headers=headers, proxy=None, **options)


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE", "PROPFIND"])
def test_any_method_reaches_the_root_without_the_gateways_key(gateway, method):
    path = "/a%2Fb/c/?q=1%202&r"
    sent = {"content": "hello", "headers": {"x-mine": "1", "authorization": "Bearer root"}}
    response = gateway.http.request(method, f"/upstream/org/echo:latest{path}", **sent)
    facts = response.json()
    assert (response.status_code, response.headers["x-own"]) == (207, "1")
    assert (facts["method"], facts["path"], facts["body"]) == (method, path, "hello")
    assert facts["headers"]["x-mine"] == "1"
    assert "root" not in json.dumps(facts["headers"])
    assert response.headers["content-security-policy"].startswith("sandbox ")
    assert not {"access-control-allow-origin", "service-worker-allowed"} & set(response.headers)


@pytest.mark.parametrize("path", ["//x.invalid/", "/@x.invalid", "/../org/echo/a", "/%2e%2e/admin"])
def test_no_path_leaves_the_server(gateway, path):
    status, body = as_written(gateway, f"/upstream/open{path}", USER)
    assert (status, json.loads(body)["path"]) == (207, path)


@pytest.mark.parametrize(
    ("to", "location"), [("/a", "/upstream/open/a"), ("//x.invalid/a", "//x.invalid/a")]
)
def test_a_redirect_is_passed_on_and_not_followed(gateway, to, location):
    response = gateway.http.get("/upstream/open/moved", params={"to": to})
    assert (response.status_code, response.headers["location"]) == (302, location)


def test_a_malformed_redirect_is_passed_on_too(gateway):
    assert as_written(gateway, "/upstream/open/moved?to=http://x.invalid:port/")[0] == 302


def test_only_the_clients_own_headers_are_sent(gateway):
    _, body = as_written(gateway, "/upstream/open/", ADMIN | {"x-mine": "é".encode()})
    headers = json.loads(body)["headers"]
    assert headers["x-mine"] == "é"
    assert not {"accept", "user-agent", "content-type", "content-length"} & set(headers)


def test_it_is_open_as_admin_is_unless_the_model_opts_in(gateway):
    def status(model, key):
        return as_written(gateway, f"/upstream/{model}/", {"x-api-key": key})[0]

    assert [status("org/echo", key) for key in ("", "user", "root")] == [401, 403, 207]
    assert [status("open", key) for key in ("", "narrow", "user")] == [401, 403, 207]
    assert [status("open", "slow") for _ in range(2)] == [207, 429]
    assert status("nothing", "root") == status("", "root") == 404
    error_of(gateway.http.post("/upstream/open/", content="a" * 1001), 413, "request_too_large")


def test_a_stream_holds_its_lease_until_the_client_leaves(gateway):
    with gateway.http.stream("GET", "/upstream/open/endless") as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        assert instances(gateway)["open"]["requests"] == 1
    wait_until(lambda: instances(gateway)["open"]["requests"] == 0)


def test_a_websocket(gateway):
    with socket_at(gateway, "/upstream/org/echo/socket", subprotocols=["chat"]) as ws:
        ws.send("hi"), ws.send(b"\1\2")
        assert (ws.subprotocol, ws.recv(), ws.recv()) == ("chat", "HI", b"\2\1")
        assert instances(gateway)["org/echo"]["requests"] == 1
        ws.send("bye")
        with pytest.raises(ConnectionClosed, match="4001"):
            ws.recv()
    with socket_at(gateway, "/upstream/org/echo/socket"):
        pass
    wait_until(lambda: instances(gateway)["org/echo"]["requests"] == 0)
    for path, headers, status in (("socket", USER, 403), ("socket", {}, 401), ("a", ADMIN, 502)):
        with (
            pytest.raises(InvalidStatus, match=str(status)),
            socket_at(gateway, f"/upstream/org/echo/{path}", headers),
        ):
            pass


@pytest.mark.skipif(not UNIX_SOCKETS, reason="The server cannot listen on a named pipe.")
def test_a_server_on_a_private_socket():
    with run_gateway({"models": {"m": echo_server("{socket}")}}) as gateway:
        assert gateway.http.get("/upstream/m/a").json()["path"] == "/a"
        with socket_at(gateway, "/upstream/m/socket", {}) as ws:
            ws.send("hi")
            assert ws.recv() == "HI"


def test_a_websockets_header_keeps_its_bytes(gateway):
    note = "é日本".encode()
    with socket_at(
        gateway, "/upstream/open/socket", ADMIN | {"x-note": note.decode("latin-1")}
    ) as ws:
        ws.send("header")
        assert ws.recv() == note


def test_a_websocket_follows_a_redirect_within_its_server(gateway):
    with socket_at(gateway, "/upstream/open/moved?to=/socket") as ws:
        ws.send("hi")
        assert ws.recv() == "HI"


def test_a_websocket_follows_no_redirect_to_another_server(gateway):
    with socket.create_server(("127.0.0.1", 0)) as other:
        path = f"/upstream/open/moved?to=http://127.0.0.1:{other.getsockname()[1]}/"
        with pytest.raises(InvalidStatus, match="502"), socket_at(gateway, path):
            pass
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_without_keys_it_is_for_this_machine_and_no_other_sites_page():
    def get(path="/upstream/m/", **headers):
        return gateway.http.get(path, headers={k.replace("_", "-"): v for k, v in headers.items()})

    with run_gateway({"models": {"m": echo_server()}}) as gateway:
        refused = {"origin": "null"}, {"sec_fetch_site": "cross-site"}, {"x_real_ip": "192.0.2.1"}
        refused += ({"referer": "http://page.example/a"},)
        assert [get(**headers).status_code for headers in refused] == [403] * 4
        assert not instances(gateway)
        apart = get(host="upstream.localhost", origin="http://upstream.localhost")
        assert (apart.status_code, "content-security-policy" in apart.headers) == (207, False)
        for path in ("/ui", "/admin/ps", "/v1/models"):
            assert get(path, host="upstream.localhost").status_code == 403


def test_an_engine_that_is_no_server_is_not_loaded_for_it():
    with scripted(["Hi."]) as (gateway, engine):
        assert "not a server" in error_of(gateway.http.get("/upstream/m/"), 400, "invalid_request")
    assert not engine.loads


def test_a_fixed_port_and_a_stop_command(tmp_path):
    port, note = free_port(), tmp_path / "stopped"
    stop = [sys.executable, "-c", "import sys; print(sys.argv[1], file=open(sys.argv[2], 'w'))"]
    model = echo_server(port)
    model["options"] |= {"port": port, "stop_command": [*stop, "{pid}", str(note)]}
    with run_gateway({"models": {"a": model, "b": model}}) as gateway:
        assert gateway.http.get("/upstream/a/").json()["headers"]["host"] == f"127.0.0.1:{port}"
        assert "is not free" in error_of(gateway.http.get("/upstream/b/"), 502, "engine_failed")
    assert not alive(int(note.read_text()))
