"""No client can hold a slot, a connection or memory without bound."""

import contextlib
import http.client
import itertools
import json
import threading

import pytest

from infermux.testing import wait_until
from tests.api.support import (
    AUDIO,
    BODIES,
    CHAT,
    COUNT,
    HELLO,
    MESSAGES,
    RESPONSES,
    connect,
    ok,
    post,
)
from tests.support import audio_part, error_of, image_part, raw_post, scripted, text_of, tone

POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
IMPATIENT = {"limits": {"client_timeout": "1s"}}


def reply(connection):
    """The status and the JSON of the next reply on a socket."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def refusal(connection):
    status, body = reply(connection)
    return status, body["error"]["code"]


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.fixture(scope="module")
def served():
    limits = {"body": "512KiB", "json_depth": 16, "messages": 5, "inputs": 3, "choices": 2}
    limits |= {"media_items": 2, "media_size": "100KiB", "image_pixels": 10_000}
    with scripted(["Hi"], config={"limits": limits | {"audio_duration": "1s"}}) as pair:
        yield pair


@pytest.mark.parametrize(
    ("path", "fields", "status", "setting"),
    [
        *((path, {"x": "a" * 2**19}, 413, "body") for path in BODIES),
        *((path, {"x": json.loads("[" * 16 + "]" * 16)}, 400, "json_depth") for path in BODIES),
        *((path, {"messages": HELLO * 6}, 400, "messages") for path in (CHAT, MESSAGES, COUNT)),
        (RESPONSES, {"input": HELLO * 6}, 400, "messages"),
        (CHAT, {"n": 3}, 400, "choices"),
        ("/v1/embeddings", {"input": ["a"] * 4}, 400, "inputs"),
        ("/v1/rerank", {"documents": ["a"] * 4}, 400, "inputs"),
        (CHAT, saying(*[image_part()] * 3), 413, "media_items"),
        (CHAT, saying(audio_part(seconds=4)), 413, "media_size"),
        (CHAT, saying(image_part(size=(101, 100))), 413, "image_pixels"),
        (CHAT, saying(audio_part(seconds=2)), 413, "audio_duration"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_a_4xx_that_names_its_setting(served, path, fields, status, setting):
    gateway, engine = served
    before = len(engine.requests), len(engine.tasks)
    code = "request_too_large" if status == 413 else "invalid_request"
    assert f"limits.{setting}" in error_of(post(gateway, path, **fields), status, code)
    assert (len(engine.requests), len(engine.tasks)) == before


@pytest.mark.parametrize(
    ("seconds", "setting"), [(2, "audio_duration"), (4, "media_size"), (20, "body")]
)
def test_limits_on_an_upload(served, seconds, setting):
    response = served[0].http.post(AUDIO, files={"file": tone(seconds=seconds)})
    assert f"limits.{setting}" in error_of(response, 413, "request_too_large")


def test_stored_items_count_as_messages(served):
    gateway, _ = served
    stored = ok(post(gateway, RESPONSES, input=HELLO * 4))["id"]
    response = post(gateway, RESPONSES, previous_response_id=stored)
    assert "limits.messages" in error_of(response, 400, "invalid_request")


def test_a_declared_length_is_refused_before_the_body_comes(served):
    with connect(served[0]) as connection:
        connection.sendall(POST + b"content-length: 99999999999\r\n\r\n")
        assert refusal(connection) == (413, "request_too_large")


@pytest.mark.parametrize(
    "sent",
    [
        POST + b"x: " + b"a" * 70_000,
        POST + b"x: " + b"a" * 70_000 + b"\r\n\r\n",
        POST + b"x: a\r\n" * 12_000 + b"\r\n",
        b"GET /" + b"a" * 70_000,
        POST + b"transfer-encoding: chunked\r\n\r\n0\r\n" + b"x: a\r\n" * 100_000,
    ],
    ids=["endless", "whole", "many", "url", "trailers"],
)
def test_large_headers(served, sent):
    with connect(served[0]) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(sent)
        assert refusal(connection) == (413, "request_too_large")


@pytest.mark.slow
def test_the_limit_on_headers_is_for_each_request_and_leaves_bodies_out(served):
    for _ in range(3):
        assert ok(post(served[0], headers={"x": "a" * 60_000}, padding="a" * 400_000))
    pieces = [b" "] * 30_000 + [json.dumps(BODIES[CHAT]).encode()]
    assert ok(served[0].http.post(CHAT, content=iter(pieces)))


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_ignored(served, chunked):
    """Java's client makes it with every request."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    body = json.dumps(BODIES[CHAT]).encode()
    for _ in range(2):
        content = iter([body]) if chunked else body
        assert text_of(served[0].http.post(CHAT, content=content, headers=offer)) == "Hi"
    with connect(served[0]) as connection:
        connection.sendall(POST + b"connection: upgrade, close\r\nupgrade: h2c\r\n")
        connection.sendall(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        assert reply(connection)[0] == 200


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", (400, "invalid_request")),
        (POST + b"transfer-encoding: chunked\r\n\r\nnot hex\r\n", (400, "invalid_request")),
        (b"CONNECT / HTTP/1.1\r\n\r\n", (405, "method_not_allowed")),
    ],
)
def test_what_is_not_a_request(served, sent, expected):
    with connect(served[0]) as connection:
        connection.sendall(sent)
        assert refusal(connection) == expected


def test_a_full_queue():
    gate, config = threading.Event(), {"limits": {"waiting": 1}}
    with scripted([gate], config=config, variant={"slots": 1}) as (gateway, engine):
        with raw_post(gateway, BODIES[CHAT]):
            wait_until(lambda: engine.active)
            with raw_post(gateway, BODIES[CHAT]):
                wait_until(lambda: gateway.metric("requests_waiting") == 1)
                for path in BODIES.keys() - {COUNT}:
                    response = post(gateway, path)
                    assert "limits.waiting" in error_of(response, 429, "queue_full")
                    assert response.headers["retry-after"]
        gate.set()
        wait_until(lambda: post(gateway).status_code == 200)


def test_large_bodies_share_one_budget_and_small_ones_get_through():
    gate, large = threading.Event(), {"padding": "a" * 700_000}
    config = {"limits": {"all_bodies": "1MiB"}}
    with scripted(lambda r: [gate] if r.stop else [], config=config) as (gateway, engine):
        with raw_post(gateway, BODIES[CHAT] | large | {"stop": "x"}):
            wait_until(lambda: engine.active)
            response = post(gateway, **large)
            assert "limits.all_bodies" in error_of(response, 429, "queue_full")
            assert response.headers["retry-after"]
            assert ok(post(gateway))
        wait_until(lambda: post(gateway, **large).status_code == 200)


def test_too_many_connections():
    gate = threading.Event()
    with scripted(["a", gate], config={"limits": {"connections": 2}}) as (gateway, _):
        with connect(gateway) as oldest, connect(gateway), gateway.stream() as first:
            next(first)
            assert refusal(oldest) == (429, "queue_full")
            with gateway.stream() as second:
                next(second)
                with connect(gateway) as third:
                    assert refusal(third) == (429, "queue_full")
        gate.set()
        wait_until(lambda: post(gateway).status_code == 200)


@pytest.mark.parametrize(
    "sent", [b"", POST, POST + b"content-length: 99\r\n\r\n{"], ids=["nothing", "head", "body"]
)
@pytest.mark.slow
def test_a_slow_sender_is_dropped(sent):
    with scripted(config=IMPATIENT) as (gateway, engine), connect(gateway) as connection:
        connection.sendall(sent)
        assert refusal(connection) == (408, "request_timeout")
        assert connection.recv(1) == b""
    assert not engine.loads


@pytest.mark.slow
def test_a_trickle_earns_no_more_time():
    def dropped():
        try:
            connection.sendall(b" ")
        except ConnectionError:
            return True
        return False

    with scripted(config=IMPATIENT) as (gateway, _), connect(gateway) as connection:
        connection.sendall(POST + b"content-length: 999999\r\n\r\n")
        wait_until(dropped)
        wait_until(lambda: gateway.metric("requests_total", outcome="cancelled") == 1)


@pytest.mark.slow
def test_a_slow_reader_loses_its_slot():
    endless = itertools.repeat("a" * 2**16)
    with (
        scripted(endless, config=IMPATIENT) as (gateway, engine),
        raw_post(gateway, BODIES[CHAT] | {"stream": True}),
    ):
        wait_until(lambda: engine.requests and not engine.active)
        assert gateway.metric("requests_total", outcome="cancelled") == 1


@pytest.mark.slow
def test_a_slow_model_is_not_a_slow_client():
    with scripted([1.5, "Hi"], config=IMPATIENT) as (gateway, _):
        assert text_of(post(gateway)) == "Hi"


def test_requests_sent_ahead_of_their_turn_are_bounded(served):
    def answered(count):
        with connect(served[0]) as connection, contextlib.suppress(ConnectionError):
            health = b"GET /health HTTP/1.1\r\n"
            connection.sendall((health + b"\r\n") * count + health + b"connection: close\r\n\r\n")
            return b"".join(iter(lambda: connection.recv(2**16), b"")).count(b"200 OK")
        return 0

    assert answered(9) == 10
    assert answered(2000) < 2000


def test_leaving_cancels_requests_that_were_sent_together():
    body = json.dumps(BODIES[CHAT]).encode()
    with scripted([threading.Event()]) as (gateway, engine):
        with connect(gateway) as connection:
            connection.sendall((POST + b"content-length: %d\r\n\r\n%b" % (len(body), body)) * 2)
            wait_until(lambda: engine.active)
        wait_until(lambda: not engine.active)
        assert len(engine.requests) == 1
