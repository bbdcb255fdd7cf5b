"""A real llama-server: started by the gateway, and already running behind `remote`."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from infermux.testing import run_gateway, wait_until
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.in_process import ENDLESS
from tests.support import (
    QUESTION,
    OfficialClient,
    error_of,
    free_port,
    raw_post,
    text_of,
    write_gguf,
)

PORT = free_port()
URL = f"http://127.0.0.1:{PORT}"
KEY = "not-a-secret"


def ask_server(path):
    with contextlib.suppress(httpx.TransportError):
        response = httpx.get(URL + path, headers={"authorization": f"Bearer {KEY}"})
        return response.json() if response.status_code == 200 else None


@pytest.fixture(scope="module", autouse=True)
def server():
    command = [assets.llama_server(), "--model", assets.smol_gguf(), "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", str(PORT), "--ctx-size", "2048", "--slots"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: ask_server("/health"))
            yield
        finally:
            process.kill()


class TestRemote(OfficialClient, EngineConformance):
    @classmethod
    def variant(cls):
        return {"source": f"{URL}/v1", "options": {"api_key": KEY}}

    def test_disconnect_reaches_the_server(self, gateway):
        def decoded():
            slots = [slot for slot in ask_server("/slots") if slot.get("id_task") == task]
            return slots[0]["next_token"][0]["n_decoded"]

        def busy():
            return [slot["id_task"] for slot in ask_server("/slots") if slot["is_processing"]]

        wait_until(lambda: not busy())
        with raw_post(gateway, ENDLESS, "/v1/completions"):
            wait_until(busy)
            (task,) = busy()
        wait_until(lambda: not busy())
        assert decoded() < 1000


class TestSupervised(OfficialClient, EngineConformance):
    @classmethod
    def variant(cls):
        options = {"command": [str(assets.llama_server())]}
        return {
            "engine": "llama-server",
            "source": assets.SMOL,
            "context": 1024,
            "options": options,
        }


def test_as_any_other_command():
    command = [str(assets.llama_server()), "-m", "{source}", "-c", "{context}", "--port", "{port}"]
    options = {
        "command": command,
        "args": ["--api-key-file", "{key_file}"],
        "ready_path": "/health",
    }
    variant = {"engine": "command", "source": str(assets.smol_gguf()), "context": 512}
    with run_gateway({"models": {"m": variant | {"options": options}}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))


def test_a_bad_flag_is_explained():
    variant = TestSupervised.variant()
    variant["options"]["args"] = ["--no-such-flag"]
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "--no-such-flag" in error_of(gateway.chat(), 502, "engine_failed")


def test_wrong_key_is_explained():
    variant = {"source": f"{URL}/v1", "options": {"api_key": "wrong"}}
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "options.api_key" in error_of(gateway.chat(), 400, "invalid_model")


@pytest.fixture(scope="module")
def small_cache():
    with run_gateway({"models": {"m": TestSupervised.variant() | {"context": 256}}}) as gateway:
        yield gateway


@pytest.mark.parametrize(("words", "tokens"), [(130, 12), (5, 140)], ids=["prompts", "replies"])
def test_requests_that_overflow_the_cache_together_all_finish(small_cache, words, tokens):
    def ask(number):
        body = ENDLESS | {"prompt": f"{number} " + "word " * words, "stream": False}
        # It cannot end, or write half of a character.
        body |= {"max_tokens": tokens, "logit_bias": {"260": 100}}
        return small_cache.http.post("/v1/completions", json=body).raise_for_status().json()

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(ask, range(3)))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [tokens] * 3
    assert [reply["choices"][0]["text"] for reply in replies] == [" the" * tokens] * 3


def test_an_architecture_that_it_does_not_know_is_refused_before_a_load(tmp_path):
    source = write_gguf(tmp_path / "m.gguf", "next-years")
    with run_gateway({"models": {"m": TestSupervised.variant() | {"source": str(source)}}}) as box:
        assert "does not know the architecture" in error_of(box.chat(), 400, "invalid_model")
