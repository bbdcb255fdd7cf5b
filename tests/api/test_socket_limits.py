"""A WebSocket is under every limit that a request is."""

import json
import signal
import threading

import pytest
from websockets.exceptions import ConnectionClosed

from infermux.system import OS
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.api.support import RESPONSES
from tests.api.test_upstream import ADMIN, socket_at
from tests.support import config_file, echo_server, instances, scripted, serving

pytestmark = pytest.mark.slow
ECHO = "/upstream/echo/socket"
MODELS = {"echo": echo_server() | {"open_upstream": True}, "m": {"engine": "scripted"}}


def keys(*more):
    return {"api_keys": [{"key": "slow", "requests_per_minute": 3}, *more], "admin_keys": ["root"]}


@pytest.fixture
def served(tmp_path):
    file = config_file(tmp_path, MODELS, server=keys("user"), limits={"all_bodies": "2MiB"})
    with run_gateway(file, [ScriptedEngine()]) as gateway:
        gateway.http.headers.update(ADMIN)
        yield gateway


def closing(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def echoed(socket, text="a"):
    socket.send(text)
    return socket.recv(60)


def test_each_message_counts_against_the_rate(served):
    with socket_at(served, ECHO, {"x-api-key": "slow"}) as socket:
        assert [echoed(socket), echoed(socket)] == ["A", "A"]
        for _ in range(10):
            socket.send("a")
        with pytest.raises(ConnectionClosed, match=r"1013.*3 requests a minute"):
            for _ in range(10):
                socket.recv(60)


@pytest.mark.parametrize("path", [ECHO, RESPONSES])
def test_it_ends_with_its_key(served, tmp_path, path):
    with socket_at(served, path, {"x-api-key": "user"}) as socket, socket_at(served, ECHO) as other:
        config_file(tmp_path, MODELS, server=keys())
        served.http.post("/admin/reload").raise_for_status()
        assert closing(socket)[0] == 1008
        assert echoed(other) == "A"


def test_an_admin_cancels_it(served):
    with socket_at(served, ECHO) as socket:
        echoed(socket)
        (running,) = served.http.get("/admin/running").json()
        served.http.post("/admin/cancel", json={"request": running["id"]}).raise_for_status()
        assert "cancelled" in closing(socket)[1]


def test_messages_that_never_end_share_the_budget_for_bodies(served):
    def begin(socket):
        with socket.send_context():
            socket.protocol.send_binary(bytes(2**20), fin=False)

    user = {"x-api-key": "user"}
    with socket_at(served, RESPONSES, user) as first, socket_at(served, RESPONSES, user) as second:
        begin(first)
        assert first.ping().wait(60)
        with pytest.raises(ConnectionClosed):
            begin(second)
            second.recv(60)
        assert first.ping().wait(60)


@pytest.mark.parametrize("path", [ECHO, RESPONSES])
def test_a_silent_one_is_closed_and_frees_its_model(path):
    with scripted(config={"models": MODELS, "limits": {"client_timeout": 1}}) as (gateway, _):
        with socket_at(gateway, path, {}) as socket:
            assert "silent" in closing(socket)[1]
        wait_until(lambda: not any(one["requests"] for one in instances(gateway).values()))


@pytest.mark.skipif(OS == "windows", reason="It has no SIGTERM.")
def test_sigterm_lets_a_reply_finish(tmp_path):
    gate = threading.Event()
    with scripted(["Hel", gate, "lo."]) as (far, engine):
        file = config_file(tmp_path, {"m": {"source": f"{far.url}/v1"}})
        with (
            serving("--config", file) as (gateway, process),
            socket_at(gateway, RESPONSES, {}) as busy,
            socket_at(gateway, RESPONSES, {}) as idle,
        ):
            busy.send(json.dumps({"type": "response.create", "input": "Hi.", "store": False}))
            wait_until(lambda: engine.active)
            process.send_signal(signal.SIGTERM)
            assert closing(idle)[0] == 1012
            gate.set()
            while (event := json.loads(busy.recv(60)))["type"] != "response.completed":
                pass
            assert event["response"]["output"][0]["content"][0]["text"] == "Hello."
            assert (closing(busy)[0], process.wait(60)) == (1012, 0)
