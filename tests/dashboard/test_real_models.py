"""Each kind of playground, on real models."""

import re

import pytest
from playwright.sync_api import expect

from infermux.testing import run_gateway
from tests import assets
from tests.dashboard.browser import check_accessibility, chromium, dashboard
from tests.dashboard.test_dashboard import say
from tests.engines.test_speech import TEXT, VOICE
from tests.support import QUESTION

WORDS = re.compile("stay at home", re.IGNORECASE)


@pytest.fixture(scope="module")
def gateway():
    models = {
        "chat": {"source": assets.SMOL, "engine": "openvino", "context": 1024},
        "embedder": {"source": assets.MINILM},
        "reranker": {"source": assets.RERANKER},
        "whisper": {"source": assets.WHISPER},
        "voice": VOICE,
        "painter": {"source": str(assets.tiny_diffusion_ir())},
    }
    with run_gateway({"models": models}) as running:
        yield running


@pytest.fixture(scope="module")
def recording(gateway, tmp_path_factory):
    body = {"model": "voice", "input": TEXT, "voice": "alloy", "response_format": "wav"}
    sound = gateway.http.post("/v1/audio/speech", json=body).raise_for_status().content
    # The browser reads only a WAV whose header has its length.
    header = (
        sound[:4] + (len(sound) - 8).to_bytes(4, "little") + sound[8 : sound.index(b"data") + 4]
    )
    samples = sound[len(header) + 4 :]
    file = tmp_path_factory.mktemp("sound") / "weather.wav"
    file.write_bytes(header + len(samples).to_bytes(4, "little") + samples)
    return file


@pytest.fixture(scope="module")
def browser(recording):
    microphone = "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"
    with chromium(*microphone, f"--use-file-for-fake-audio-capture={recording}") as running:
        yield running


@pytest.fixture
def playground(browser, gateway):
    """A function that opens the playground on a model."""
    with dashboard(browser, gateway, "playground") as page:

        def choose(model):
            gateway.http.post("/admin/load", json={"model": model}).raise_for_status()
            page.reload()
            page.locator("#model").select_option(model)
            return page

        yield choose


def test_a_chat_shows_its_speed_and_its_cached_tokens(playground):
    page = playground("chat")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("24")
    say(page, QUESTION)
    expect(page.locator(".text")).to_contain_text("Paris")
    expect(page.locator(".reply footer")).to_contain_text("first token in")
    say(page, "And of Italy?")
    expect(page.locator(".reply footer")).to_have_count(2)
    expect(page.locator(".reply footer").last).to_contain_text(
        re.compile(r"[1-9]\d* of \d+ prompt")
    )
    expect(page.locator(".reply header").last).to_contain_text("openvino · cpu")


@pytest.mark.parametrize(("model", "button"), [("embedder", "Compare"), ("reranker", "Rank")])
def test_texts_are_ordered_by_their_score(playground, model, button):
    page = playground(model)
    expect(page.get_by_label("Message")).to_be_hidden()
    page.get_by_role("button", name=button).click()
    expect(page.locator(".scores td:first-child")).to_contain_text(["Paris", "Tokyo", "Bread"])
    best, _, worst = map(float, page.locator(".scores td.amount").all_inner_texts())
    assert 1 >= best > 0.6 > 0.2 > worst
    expect(page.locator("#outcome footer")).to_contain_text("a second")
    check_accessibility(page)


def test_a_file_is_transcribed(playground, recording):
    page = playground("whisper")
    page.get_by_role("button", name="Transcribe").click()
    expect(page.get_by_role("alert")).to_have_text("Choose a file, or record one.")
    page.locator("#sound").set_input_files(recording)
    expect(page.locator(".transcript")).to_contain_text(WORDS)
    check_accessibility(page)


def test_the_microphone_is_transcribed(playground):
    page = playground("whisper")
    page.evaluate(
        """() => {
            const ask = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
            navigator.mediaDevices.getUserMedia = async (wanted) => {
                window.microphone = await ask(wanted);
                window.heard = new AudioContext();
                return microphone;
            };
        }"""
    )
    page.get_by_role("button", name="Record").click()
    expect(page.locator("#sound-name")).to_have_text("The microphone is on.")
    # The fake microphone repeats its file. By the audio clock, it has then played it twice.
    page.evaluate("new Promise(done => setInterval(() => heard.currentTime > 10 && done(), 100))")
    page.get_by_role("button", name="Stop and transcribe").click()
    expect(page.locator(".transcript")).to_contain_text(re.compile("weather|cold|home|tea"))
    assert page.evaluate("microphone.getTracks().map(track => track.readyState)") == ["ended"]


def test_speech_can_be_played(playground):
    page = playground("voice")
    page.get_by_role("button", name="Speak").click()
    expect(page.get_by_label("The speech")).to_have_js_property("ended", True)
    assert page.get_by_label("The speech").evaluate("player => player.currentTime") > 1
    check_accessibility(page)


def test_an_image_is_shown(playground):
    page = playground("painter")
    page.get_by_label("Size").fill("96x64")
    page.get_by_label("Steps").fill("2")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_alt_text("A lighthouse at dusk")).to_have_js_property("naturalWidth", 96)
    check_accessibility(page)
    page.get_by_label("Size").fill("huge")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("alert")).to_contain_text("size")
