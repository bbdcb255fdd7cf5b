"""The upstream client, against another infermux and against servers that misbehave."""

import asyncio
import contextlib
import itertools
import json
import threading

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from infermux.runtime.upstream.reply import upstream_error
from infermux.runtime.upstream.sse import EventReader
from infermux.sdk import InvalidRequest, Started, ToolCall, Upstream
from infermux.testing import run_gateway, wait_until
from tests.support import error_of, free_port, http_server, image_part, raw_post, scripted, text_of

HELLO = {"messages": [{"role": "user", "content": "Hello."}]}


def fronting(url, **options):
    return run_gateway({"models": {"far": {"source": f"{url}/v1", "options": options}}})


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def call(index, call_id, name, arguments):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


@contextlib.contextmanager
def replaying(*chunks, status=200, models=("only",), **options):
    """A gateway in front of a server that answers every chat with `chunks`."""
    seen = []

    def handle(request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": name} for name in models]})
        body = request.rfile.read(int(request.headers["content-length"]))
        seen.append((request.headers, json.loads(body)))
        events = b"".join(b"data: %b\r\n\r\n" % json.dumps(item).encode() for item in chunks)
        return request.answer(status, events if status == 200 else chunks[0])

    with http_server(handle) as url, fronting(url, **options) as gateway:
        yield gateway, seen


def test_a_request_crosses_two_gateways_unchanged():
    picture = image_part()
    past = {"id": "c", "function": {"name": "read", "arguments": "{}"}}
    fields = {
        "messages": [
            {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Hi"}, picture]},
            {"role": "assistant", "content": "x", "reasoning_content": "y", "tool_calls": [past]},
            {"role": "tool", "tool_call_id": "c", "content": "z"},
        ],
        "tools": [{"function": {"name": "read", "parameters": {"type": "object"}}}],
        "tool_choice": "required",
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"enable_thinking": "true"},
        "logit_bias": {"5": 1},
        "stop": ["END"],
        "top_k": 4,
    }
    with scripted(["Hi", ToolCall("id", "read", "{}")]) as (far, engine), fronting(far.url) as near:
        direct, relayed = far.chat(**fields).json(), near.chat(**fields).json()
        card = near.http.get("/v1/models/far").json()
    assert replace(engine.requests[0], relay={}) == replace(engine.requests[1], relay={})
    assert (relayed["choices"], relayed["usage"]) == (direct["choices"], direct["usage"])
    assert (card["context_length"], card["modalities"]) == (4096, ["text", "image", "audio"])


def test_each_chunk_is_passed_on_as_it_arrives():
    gate = threading.Event()
    with scripted(["a", gate, "b"]) as (far, _), fronting(far.url) as near, near.stream() as chunks:
        assert [next(chunks)["choices"][0]["delta"]["content"] for _ in range(2)] == ["", "a"]
        gate.set()
        assert next(chunks)["choices"][0]["delta"]["content"] == "b"


@pytest.mark.parametrize("before", [[], [Started()], ["token"]], ids=["early", "prefill", "decode"])
def test_disconnects_reach_the_server_and_leak_no_connection(before):
    with scripted([*before, threading.Event()]) as (far, engine), fronting(far.url) as near:
        for _ in range(3):
            with contextlib.ExitStack() as clients:
                for _ in range(4):
                    clients.enter_context(raw_post(near, HELLO))
                wait_until(lambda: engine.active == 4)
            wait_until(lambda: engine.active == 0)
        engine.script = ["fine"]
        assert text_of(near.chat()) == "fine"


def test_a_silent_server_times_out():
    with scripted(["a", threading.Event()]) as (far, _), fronting(far.url, timeout="300ms") as near:
        assert "Timeout" in error_of(near.chat(), 502, "engine_failed")


def test_key_model_and_forwarded_fields():
    options = {"api_key": "k", "model": "unlisted", "forward": ["keep_alive"]}
    with replaying(chunk("stop", content="ok"), **options) as (gateway, seen):
        assert text_of(gateway.chat(keep_alive="5m", other=1)) == "ok"
    headers, body = seen[0]
    assert headers["authorization"] == "Bearer k"
    assert (body["model"], body["keep_alive"], "other" in body) == ("unlisted", "5m", False)


def test_reasoning_and_text_in_one_chunk():
    with replaying(chunk("stop", reasoning="Think.", content="Say.")) as (gateway, _):
        message = gateway.chat().json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Think.", "Say.")


@pytest.mark.parametrize(
    "deltas",
    [
        [call(0, "x", "a", '{"n"'), call(1, "y", "b", "{}"), call(0, None, None, ": 1}")],
        [call(0, "x", "a", '{"n": 1}'), call(0, "y", "b", {})],
        [call(0, "x", "a", '{"n": 1}'), call(1, "x", "b", "")],
        [call(None, None, "a", '{"n": 1}'), call(None, None, "b", "{}")],
    ],
    ids=["interleaved", "same index", "same id", "neither"],
)
def test_calls_are_assembled_with_unique_ids(deltas):
    with replaying(*(chunk(tool_calls=[d]) for d in deltas), chunk("stop")) as (gateway, _):
        choice = gateway.chat().json()["choices"][0]
    calls = choice["message"]["tool_calls"]
    assert [tuple(c["function"].values()) for c in calls] == [("a", '{"n": 1}'), ("b", "{}")]
    assert (len({c["id"] for c in calls}), choice["finish_reason"]) == (2, "tool_calls")


def test_a_call_cut_off_by_the_output_limit_is_no_call():
    with replaying(chunk("length", tool_calls=[call(0, "x", "a", '{"n')])) as (gateway, _):
        choice = gateway.chat().json()["choices"][0]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)


@pytest.mark.parametrize(
    "chunks", [[], [chunk(content="a")], [chunk(content="a"), {"error": "died"}], ["nonsense"]]
)
def test_an_unfinished_reply_is_an_error(chunks):
    with replaying(*chunks) as (gateway, _):
        error_of(gateway.chat(), 502, "engine_failed")


@pytest.mark.parametrize(
    ("status", "ours", "code"),
    [
        (400, 400, "invalid_request"),
        (200, 400, "invalid_request"),
        (404, 400, "invalid_model"),
        (307, 400, "invalid_model"),
        (503, 502, "engine_failed"),
    ],
)
def test_a_refused_stream_is_a_real_http_error(status, ours, code):
    with replaying({"error": {"code": 400, "message": "No."}}, status=status) as (gateway, _):
        assert "No." in error_of(gateway.chat(stream=True), ours, code)


def test_logprobs_that_the_server_ignores_are_refused():
    with replaying(chunk("stop", content="ok")) as (gateway, _):
        assert "logprobs" in error_of(gateway.chat(logprobs=True), 400, "invalid_request")


@pytest.mark.parametrize(
    "message",
    [
        "request (900 tokens) exceeds the available context size (512 tokens), try increasing it",
        "This model's maximum context length is 512 tokens. However, your request has 900 input",
    ],
)
def test_overflow_is_reworded_for_agents(message):
    error = upstream_error(400, json.dumps({"error": {"message": message}}).encode())
    assert str(error).startswith("prompt is too long: 900 tokens > 512 maximum.")


def test_a_server_with_several_models_needs_one_named():
    with replaying(models=("farm", "other")) as (gateway, _):
        assert "Did you mean 'farm'" in error_of(gateway.chat(), 400, "invalid_model")


def test_a_server_that_is_down_is_listed_and_explained():
    with fronting(f"http://127.0.0.1:{free_port()}") as gateway:
        assert gateway.http.get("/v1/models").json()["data"][0]["context_length"] is None
        assert "server is running" in error_of(gateway.chat(), 502, "engine_failed")


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 80)))
def test_events_survive_any_cuts(newline, cuts):
    lines = [b": comment", b"event: x", b"data: one", b"data:two", b"", b"", b"data: \xe4\xbd\xa0"]
    stream, reader = newline.join(lines), EventReader()
    edges = [0, *sorted(cuts), 100]
    events = [e for a, b in itertools.pairwise(edges) for e in reader.feed(stream[a:b])]
    assert events + reader.finish() == [b"one\ntwo", b"\xe4\xbd\xa0"]


def test_output_caps_are_clamped_and_dropped_if_the_server_refuses_them():
    refusal = "This model's maximum context length is 4096 tokens. However, you requested 4097."

    def script(request):
        return [InvalidRequest(refusal)] if request.max_tokens == 4096 else ["a"] * 20

    with scripted(script) as (far, engine), fronting(far.url) as near:
        assert text_of(near.chat(max_tokens=10**6)) == "a" * 20
        assert [request.max_tokens for request in engine.requests] == [4096, None]
        engine.script = ["a"] * 20
        reply = near.http.post("/v1/completions", json={"prompt": "x", "max_tokens": -1}).json()
        assert reply["choices"][0]["text"] == "a" * 20


def test_the_config_says_what_a_silent_server_takes():
    messages = [{"role": "user", "content": [image_part()]}]
    with replaying(chunk("stop", content="ok")) as (gateway, _):
        assert "`modalities`" in error_of(
            gateway.chat(messages=messages), 400, "unsupported_modality"
        )
        url = gateway.http.get("/admin/models").json()["models"][0]["variants"][0]["source"]
        with run_gateway({"models": {"m": {"source": url, "modalities": ["image"]}}}) as seeing:
            assert text_of(seeing.chat(messages=messages)) == "ok"


def test_a_client_that_is_cancelled_as_it_closes_leaves_nothing_open(monkeypatch):
    """A shutdown does that to a listing of a remote's models, or to a check of its health."""
    sessions, init = [], aiohttp.ClientSession.__init__
    monkeypatch.setattr(
        aiohttp.ClientSession, "__init__", lambda s, **k: (sessions.append(s), init(s, **k))[1]
    )

    async def cancelled(url):
        with pytest.raises(asyncio.CancelledError):
            async with Upstream(url) as client:
                await client.get("/v1/models")
                asyncio.current_task().cancel()

    with scripted() as (far, _):
        asyncio.run(cancelled(far.url))
    assert [session.closed for session in sessions] == [True, True]


def test_a_server_of_unknown_kind_gets_both_names_of_a_penalty():
    with replaying(chunk("stop", content="ok")) as (gateway, seen):
        text_of(gateway.chat(repetition_penalty=1.5))
    assert (seen[0][1]["repetition_penalty"], seen[0][1]["repeat_penalty"]) == (1.5, 1.5)
