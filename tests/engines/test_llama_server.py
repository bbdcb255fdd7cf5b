"""The `remote` engine in front of a real llama-server."""

import contextlib
import subprocess

import httpx
import pytest

from infermux.testing import run_gateway, wait_until
from infermux.testing.conformance import EngineConformance
from tests import assets
from tests.in_process import ENDLESS
from tests.support import OfficialClient, error_of, free_port, raw_post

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


def test_wrong_key_is_explained():
    variant = {"source": f"{URL}/v1", "options": {"api_key": "wrong"}}
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "options.api_key" in error_of(gateway.chat(), 400, "invalid_model")
