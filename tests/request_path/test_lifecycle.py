"""Loading, failing, disconnecting and shutting down."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openai
import pytest

from infermux.sdk import EngineFailed, InvalidModel, InvalidRequest, Started, engine_thread
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.support import error_of, openai_client, raw_post, scripted, serving, text_of

HELLO = {"messages": [{"role": "user", "content": "Hello."}], "prompt": "Hello."}


def test_concurrent_first_requests_share_one_load():
    gate = threading.Event()
    with scripted(loading=[gate]) as (gateway, engine), ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(gateway.chat) for _ in range(5)]
        wait_until(lambda: gateway.metric("requests_waiting") == 5)
        gate.set()
        assert all(text_of(reply.result()) for reply in replies)
        assert len(engine.loads) == gateway.metric("model_loaded") == 1


def test_ready_waits_for_preloads():
    gate = threading.Event()
    with scripted(loading=[gate], variant={"preload": True}) as (gateway, engine):
        assert gateway.http.get("/health").status_code == 200
        assert gateway.http.get("/ready").status_code == 503
        gate.set()
        wait_until(lambda: gateway.http.get("/ready").status_code == 200)
        assert engine.loaded
    assert not engine.loaded


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "n": 3}])
@pytest.mark.parametrize("before", [[], [Started()], ["token"]], ids=["early", "prefill", "decode"])
def test_disconnect_stops_the_engine(path, fields, before):
    with scripted([*before, threading.Event()]) as (gateway, engine):
        with raw_post(gateway, HELLO | fields, path):
            wait_until(lambda: engine.active == fields.get("n", 1))
        wait_until(lambda: gateway.metric("requests_total", outcome="cancelled") == 1)
        assert engine.active == gateway.metric("requests_running") == 0


def test_a_load_outlives_the_request_that_began_it():
    gate = threading.Event()
    with scripted(loading=[gate]) as (gateway, engine):
        with raw_post(gateway, HELLO):
            wait_until(lambda: engine.loads)
        wait_until(lambda: gateway.metric("requests_waiting") == 0)
        gate.set()
        wait_until(lambda: engine.loaded)
        assert text_of(gateway.chat())
        assert (len(engine.loads), len(engine.requests)) == (1, 1)


def test_an_early_failure_of_a_stream_keeps_its_status():
    with scripted([InvalidRequest("No.")]) as (gateway, _):
        assert error_of(gateway.chat(stream=True), 400, "invalid_request") == "No."


@pytest.mark.parametrize("fault", [EngineFailed("It died."), KeyError("bug"), Started()])
def test_a_failure_mid_reply_is_never_a_normal_finish(fault):
    with scripted(["Some", fault]) as (gateway, _), openai_client(gateway) as client:
        error_of(gateway.chat(), 502, "engine_failed")
        with gateway.stream() as stream:
            *chunks, last = stream
        assert last["error"]["code"] == "engine_failed"
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        with pytest.raises(openai.APIError):
            list(client.chat.completions.create(model="m", messages=HELLO["messages"], stream=True))


@pytest.mark.slow
def test_a_broken_model_fails_alone():
    broken = ScriptedEngine(name="broken", loading=[InvalidModel("Bad file.", "Replace it.")])
    models = {"bad": {"engine": "broken", "preload": True}, "good": {"engine": "scripted"}}
    with run_gateway({"models": models}, [broken, ScriptedEngine()]) as gateway:
        assert "Bad file. Replace it." in error_of(gateway.chat(model="bad"), 400, "invalid_model")
        assert text_of(gateway.chat(model="good"))
        assert gateway.http.get("/ready").json()["failed"] == {"bad": "invalid_model"}
        broken.loading = []
        wait_until(lambda: gateway.chat(model="bad").status_code == 200)


def test_a_model_that_dies_is_loaded_again():
    with scripted() as (gateway, engine):
        text_of(gateway.chat())
        engine.loaded[0].kill()
        wait_until(lambda: not engine.loaded)
        assert text_of(gateway.chat())
        assert len(engine.loads) == 2


def test_a_long_wait_gets_keep_alives():
    gate = threading.Event()
    config = {"server": {"hold_headers": "20ms", "keep_alive": "10ms"}}
    with (
        scripted(["Hi"], loading=[gate], config=config) as (gateway, _),
        gateway.stream() as chunks,
    ):
        deltas = [next(chunks)["choices"][0]["delta"] for _ in range(3)]
        assert deltas == [{"role": "assistant", "content": ""}, {}, {}]
        gate.set()
        assert {"content": "Hi"} in [chunk["choices"][0]["delta"] for chunk in chunks]


@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.slow
def test_sigterm_drains_then_exits(tmp_path, finishes):
    gate = threading.Event()
    with scripted(["one ", gate, "two"]) as (upstream, _):
        config = tmp_path / "config.toml"
        config.write_text(
            f'server.drain_timeout = {60 if finishes else 1}\nmodels.m.source = "{upstream.url}/v1"'
        )
        with serving("--config", config) as (gateway, process), gateway.stream() as chunks:
            next(chunks)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses_connections(gateway.url))
            if finishes:
                gate.set()
                assert list(chunks)[-1]["choices"][0]["finish_reason"] == "stop"
            else:
                assert list(chunks)[-1]["error"]["code"] == "shutting_down"
            assert process.wait(60) == 0


def refuses_connections(url):
    try:
        httpx.get(f"{url}/health", trust_env=False)
    except httpx.TransportError:
        return True
    return False


@pytest.mark.parametrize("stage", ["load", "run", "close"])
def test_a_panic_on_an_engines_thread_is_a_failure_not_a_hang(stage):
    class Panic(BaseException):
        pass

    def at(name):
        if name == stage:
            raise Panic("panicked")
        return SimpleNamespace(run=lambda: at("run"), stop=lambda: None, close=lambda: at("close"))

    async def outcome():
        try:
            async with engine_thread(lambda: at("load")) as thread:
                return await thread.died()
        except RuntimeError as error:
            return str(error)

    assert "panicked" in asyncio.run(outcome())
