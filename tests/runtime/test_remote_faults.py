"""A server elsewhere that breaks its connections, hangs, or is not an API at all."""

import codecs
import contextlib
import gzip
import json
import socket
import struct
import threading

import pytest

from infermux.testing import ScriptedEngine, run_gateway
from tests.support import error_of, http_server, text_of

CHUNKS = [{"delta": {"content": "One"}}, {"delta": {"content": " two"}, "finish_reason": "stop"}]
STREAM = b"".join(b"data: %b\n\n" % json.dumps({"choices": [c]}).encode() for c in CHUNKS)
STREAM += b"data: [DONE]\n\n"


@contextlib.contextmanager
def remote(answer, *, spare=False, listing=lambda: None, **options):
    """Gives the gateway, and the POSTs that the server has had."""
    posts = []

    def handle(request):
        if request.command == "GET":
            return request.answer(listing() or 200, {"data": [{"id": "m"}]})
        posts.append(request)
        return answer(request)

    with http_server(handle) as url:
        variants = [{"source": url, "options": options}, *[{"engine": "scripted"}] * spare]
        config = {"models": {"m": {"variants": variants}}}
        with run_gateway(config, [ScriptedEngine(["Spare"])]) as gateway:
            yield gateway, posts


def read(request):
    return request.rfile.read(int(request.headers["content-length"]))


def test_a_reply_is_delivered_though_its_connection_breaks_after_the_end():
    def answer(request):
        read(request)
        head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        request.wfile.write(head + b"%x\r\n%b\r\n" % (len(STREAM), STREAM))

    with remote(answer) as (gateway, _):
        assert [text_of(gateway.chat()) for _ in range(5)] == ["One two"] * 5


def test_a_stream_may_begin_with_a_byte_order_mark():
    with remote(lambda r: read(r) and r.answer(200, codecs.BOM_UTF8 + STREAM)) as (gateway, _):
        assert text_of(gateway.chat()) == "One two"


def test_a_stream_may_be_compressed_though_that_was_not_asked_for():
    def answer(request):
        read(request)
        request.answer(200, gzip.compress(STREAM), {"content-encoding": "gzip"})

    with remote(answer) as (gateway, posts):
        assert text_of(gateway.chat()) == "One two"
    assert posts[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize("reset", [False, True])
def test_a_post_that_may_have_been_read_is_not_sent_again(reset):
    def answer(request):
        read(request)
        if reset:
            request.connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )

    with remote(answer) as (gateway, posts):
        error_of(gateway.chat(), 502, "engine_failed")
        assert len(posts) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings", "/v1/audio/speech"])
def test_a_web_page_is_called_one(path):
    page = b"\n<!DOCTYPE html><title>Sign in</title>"
    with remote(lambda r: read(r) and r.answer(200, page)) as (gateway, _):
        body = (
            {"messages": [{"role": "user", "content": "a"}]} if "chat" in path else {"input": "a"}
        )
        assert "HTML page" in error_of(gateway.http.post(path, json=body), 502, "engine_failed")


@pytest.mark.parametrize("prompt", ["Hello.", "a" * 2**25], ids=["read", "unread"])
def test_a_request_that_a_server_sits_on_goes_to_the_next_variant(prompt):
    over = threading.Event()
    with remote(lambda _: over.wait(), spare=True, timeout="200ms") as (gateway, _):
        reply = gateway.chat(prompt)
        over.set()
    # The spare's window is too small for the long one, and says so.
    assert "Spare" in reply.text or ("Timeout" in reply.text and "too small" in reply.text)


def test_a_request_goes_to_the_next_variant_once_its_server_fails_health_checks():
    over, begun = threading.Event(), threading.Event()

    def answer(_):
        begun.set()
        over.wait()

    checks = {"listing": lambda: begun.is_set() and 503, "health_interval": "20ms"}
    with remote(answer, spare=True, **checks) as (gateway, _):
        assert text_of(gateway.chat()) == "Spare"
        over.set()


def test_raw_sound_may_begin_like_a_tag():
    with remote(lambda r: read(r) and r.answer(200, b"<\x00\x01\x02")) as (gateway, _):
        reply = gateway.http.post("/v1/audio/speech", json={"input": "a", "response_format": "pcm"})
        assert reply.content == b"<\x00\x01\x02"
