"""SmolVLM by its hub id, through llama.cpp's own converter, on both engines."""

import contextlib
import re
import threading

import pytest

from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.engines.variants import ENGINES
from tests.support import image_part, raw_post, text_of

# It reads an image as 17 tiles of 64 tokens. Each tile is a batch.
TILES = 17


@contextlib.contextmanager
def serving_smolvlm(engine, **keys):
    variant = {"engine": engine, "source": assets.SMOLVLM, "context": 8192} | keys
    with run_gateway({"models": {"m": variant}, "snapshots": {"disk": 0}}) as running:
        running.http.timeout = 1800
        yield running


@pytest.mark.parametrize("engine", ENGINES)
def test_it_describes_an_image(engine):
    question = [image_part("red", (640, 160)), {"type": "text", "text": "What colour is this?"}]
    with serving_smolvlm(engine) as gateway:
        assert "red" in text_of(gateway.chat(question, temperature=0, max_tokens=12)).lower()


def images_request(count):
    images = [image_part((number, 0, 255), (512, 512)) for number in range(count)]
    content = [*images, {"type": "text", "text": "Describe these."}]
    return {"model": "m", "messages": [{"role": "user", "content": content}], "stream": True}


def test_llamacpp_encodes_no_further_tile_once_the_client_has_left(monkeypatch):
    from infermux_plugins.llamacpp.projector import Projector

    tiles, has_left, decode = [], threading.Event(), Projector.decode

    def held_until_the_client_leaves(*arguments):
        tiles.append(arguments)
        has_left.wait()
        return decode(*arguments)

    monkeypatch.setattr(Projector, "decode", held_until_the_client_leaves)
    with serving_smolvlm("llamacpp") as gateway:
        with raw_post(gateway, images_request(1)):
            wait_until(lambda: tiles, 1800)
        wait_until(lambda: not gateway.http.get("/admin/running").json())
        has_left.set()
        assert text_of(gateway.chat("Hello.", max_tokens=2))
    assert len(tiles) == 1


def test_llama_server_stops_between_tiles_once_the_client_has_left():
    """It looks for a lost client once a second, and no CPU encodes three images in that."""

    def logged(words):
        lines = gateway.http.get("/admin/logs").text
        return len(re.findall(words, lines))

    with serving_smolvlm("llama-server", options={"args": ["-lv", "4"]}) as gateway:
        with raw_post(gateway, images_request(6)):
            wait_until(lambda: logged("encoding mtmd batch"), 1800)
        wait_until(lambda: logged("stop processing"), 1800)
        print("tiles encoded:", tiles := logged("encoding mtmd batch"))
        assert tiles == logged("n_chunks = 1\\b") < 3 * TILES
