"""No key can harm another, or learn what only an admin should."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.api.http import throttling
from infermux.sdk import EngineFailed, InvalidRequest
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.api.support import CHAT, DIALECTS, bearer, connect, ok, post
from tests.support import error_of, http_server, instances, picture, scripted

GUEST = {"name": "guest", "key": "guest", "models": ["open-*"]}
MONITOR = {"key": "monitor", "models": []}
KEYS = {"api_keys": [{"name": "anna", "key": "a"}, "b", GUEST, MONITOR], "admin_keys": ["root"]}
SECRET = "postgres://user:hunter2@db/private in /srv/models/private.gguf"


@contextlib.contextmanager
def shared(*script, **config):
    with scripted(*script, config={"server": KEYS} | config) as (gateway, engine):
        gateway.http.headers.update(bearer("root"))
        yield gateway, engine


def sent(gateway, key, size, declared=None):
    """A connection that has sent a chat request, or the first `size` bytes of one."""
    body = json.dumps({"messages": [{"role": "user", "content": "a" * size}]}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {key}\r\n"
    connection = connect(gateway)
    connection.sendall(f"{head}content-length: {declared or len(body)}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.parametrize(
    ("limits", "size"),
    [({"waiting": 8}, 1), ({"connections": 16}, 1), ({"all_bodies": "4MiB"}, 300_000)],
    ids=["queue", "connections", "bodies"],
)
def test_a_key_that_takes_all_it_can_leaves_room_for_another(limits, size):
    gate = threading.Event()
    with shared(["a", gate], limits=limits) as (gateway, _), contextlib.ExitStack() as stack:

        def taken():
            return gateway.metric("requests_waiting") + gateway.metric("requests_running")

        def refused():
            return gateway.metric("key_requests_total", key="anna", outcome="queue_full")

        count = 0
        while not refused():
            stack.enter_context(sent(gateway, "a", size))
            count += 1
            wait_until(lambda count=count: taken() + refused() == count)
        other = stack.enter_context(sent(gateway, "b", size))
        wait_until(lambda: taken() == count)
        gate.set()
        assert other.recv(12) == b"HTTP/1.1 200"


def test_slow_links_of_one_key_leave_download_slots_for_another():
    gate, asked = threading.Event(), []

    def serve(request):
        asked.append(request.path)
        if "slow" in request.path:
            gate.wait()
        request.answer(200, picture())

    def see(key, *names):
        parts = [{"type": "image_url", "image_url": {"url": f"{url}/{name}"}} for name in names]
        return post(gateway, CHAT, bearer(key), messages=[{"role": "user", "content": parts}])

    media = {"allowed_domains": ["127.0.0.1"], "allowed_networks": ["127.0.0.0/8"]}
    with (
        http_server(serve) as url,
        shared(media=media) as (gateway, _),
        ThreadPoolExecutor(5) as pool,
    ):
        slow = [pool.submit(see, "a", *(f"slow{n}{k}" for k in range(4))) for n in range(5)]
        try:
            wait_until(lambda: len(gateway.http.get("/admin/running").json()) == 5 and asked[3:])
            ok(see("b", "quick"))
            assert len(asked) == 5
        finally:
            gate.set()
        assert all(reply.result().is_success for reply in slow)


def test_a_key_unloads_only_what_it_may_use_and_nobody_else_is_using():
    def stop(key, model="m", **more):
        body = {"model": model, "keep_alive": 0, "stream": False} | more
        reply = gateway.http.post("/api/generate", json=body, headers=bearer(key))
        return reply.raise_for_status().headers.get("x-infermux-left-out"), len(instances(gateway))

    models = {"m": {"engine": "scripted"}, "open-preset": {"from": "m"}}
    with shared(models=models) as (gateway, _):
        ok(gateway.http.post("/admin/load", json={"model": "m"}))
        assert stop("guest", "open-preset") == ("keep_alive", 1)
        assert stop("guest", "open-preset", prompt="Hello.") == ("keep_alive", 1)
        assert stop("root") == (None, 0)
        ok(post(gateway, CHAT, bearer("a"), model="m"))
        assert stop("b") == ("keep_alive", 1)
        assert stop("b", prompt="Hello.") == (None, 1)
        assert stop("a") == (None, 0)


def test_guessing_is_slowed_and_a_right_key_still_gets_in(monkeypatch):
    monkeypatch.setattr(throttling, "_SECONDS_PER_GUESS", 0.001)
    monkeypatch.setattr(throttling, "_FORGOTTEN_AFTER_SECONDS", 3600)
    with shared() as (gateway, _):
        same = [post(gateway, CHAT, bearer("mistyped")).status_code for _ in range(20)]
        guesses = [post(gateway, CHAT, bearer(f"guess{n}")).status_code for n in range(12)]
        assert (same, guesses) == ([401] * 20, [401] * 9 + [429] * 3)
        assert gateway.http.get("/admin/ps", headers=bearer("another")).status_code == 429
        ok(post(gateway, CHAT, bearer("a")))


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    (damaged := tmp_path_factory.mktemp("private") / "private.gguf").write_bytes(b"GGUF junk")
    engines = [
        ScriptedEngine(),
        ScriptedEngine(name="exits", loading=[EngineFailed(SECRET)]),
        ScriptedEngine(["a", EngineFailed(SECRET)], name="breaks"),
        ScriptedEngine([InvalidRequest("/srv/models/private takes no such thing.")], name="picky"),
    ]
    models = {f"open-{engine.name}": {"engine": engine.name} for engine in engines}
    models |= {
        "open-damaged": {"source": str(damaged)},
        "private": {"variants": [{"engine": "exits"}, {"source": str(damaged)}], "preload": True},
        "open-preset": {"from": "private"},
        "private-too": {"engine": "scripted"},
    }
    with run_gateway({"models": models, "server": KEYS}, engines) as gateway:
        wait_until(lambda: gateway.http.get("/ready").is_success)
        yield gateway


@pytest.mark.parametrize("model", ["exits", "breaks", "picky", "damaged", "preset"])
def test_only_an_admin_sees_what_an_error_says_of_the_machine(broken, model):
    assert "private" in post(broken, CHAT, bearer("root"), model=f"open-{model}").text
    for path, key, stream in zip(
        DIALECTS, ("guest", "a", "guest"), (False, True, True), strict=True
    ):
        said = post(broken, path, bearer(key), model=f"open-{model}", stream=stream).text
        assert "error" in said
        assert "private" not in said


def test_a_restricted_key_sees_no_other_name(broken):
    def read(path, key):
        return broken.http.get(path, headers=bearer(key)).raise_for_status().text

    ok(post(broken, CHAT, bearer("a"), model="private-too"))
    ok(post(broken, CHAT, bearer("guest"), model="open-scripted"))
    shown = broken.http.post("/api/show", json={"model": "open-preset"}, headers=bearer("guest"))
    seen = "".join(
        read(path, "guest") for path in ("/metrics", "/ready", "/v1/models", "/api/tags")
    )
    seen += shown.raise_for_status().text + broken.http.get("/ready").text
    assert [word for word in ("private", "anna") if word in seen] == []
    assert 'key="guest"' in seen and 'model="open-scripted"' in seen
    assert all('model="private-too"' in read("/metrics", key) for key in ("b", "monitor"))
    assert "private" in read("/ready", "root")


def test_a_wrong_model_is_still_named_to_whoever_asked(broken):
    assert "nothing" in error_of(
        post(broken, CHAT, bearer("a"), model="nothing"), 404, "model_not_found"
    )


def test_a_key_does_not_unload_what_another_is_waiting_for():
    gate, stop = threading.Event(), {"model": "m", "keep_alive": 0}
    with (
        scripted(config={"server": KEYS}, loading=[gate]) as (gateway, engine),
        sent(gateway, "a", 1),
    ):
        wait_until(lambda: engine.loads)
        reply = gateway.http.post("/api/generate", json=stop, headers=bearer("b"))
        assert reply.headers["x-infermux-left-out"] == "keep_alive"
        gate.set()
