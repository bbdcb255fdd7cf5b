"""A Piper voice and Whisper, by their hub ids, through the official client."""

import io
import itertools
import re
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import openai
import psutil
import pytest

from infermux.media.transcoder import transcode
from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.engines import recordings
from tests.support import QUESTION, openai_client, text_of

TEXT = "The weather is cold today. We should stay at home and make some tea."
# Without noise, it says a text in the same way each time.
VOICE = {"source": assets.VOICE, "options": {"noise_scale": 0, "noise_w": 0}}


@pytest.fixture(scope="module")
def gateway():
    models = {"voice": VOICE, "whisper": {"source": assets.WHISPER}}
    with run_gateway({"models": models | {"apart": VOICE | {"isolation": "process"}}}) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with openai_client(gateway) as client:
        yield client


def say(client, text=TEXT, **fields):
    return client.audio.speech.create(input=text, **{"model": "voice", "voice": "nova"} | fields)


def hear(client, sound, **fields):
    return client.audio.transcriptions.create(model="whisper", file=("clip", sound), **fields)


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def seconds(sound):
    return sum(map(len, transcode(sound, 600))) / 32_000


@pytest.mark.parametrize(
    ("kind", "container"),
    [(None, "mp3"), ("opus", "ogg"), ("aac", "aac"), ("flac", "flac"), ("wav", "wav")],
)
def test_whisper_transcribes_what_the_voice_said(client, kind, container):
    reply = say(client, **{"response_format": kind} if kind else {})
    assert reply.response.headers["content-type"] == f"audio/{kind or 'mpeg'}"
    with av.open(io.BytesIO(reply.content)) as file:
        assert file.format.name == container
    assert words(hear(client, reply.content).text) == words(TEXT)


def test_raw_samples_are_at_24_khz_and_one_sentence_has_its_length_in_its_header(client):
    raw, whole = (say(client, "Good morning.", response_format=k).content for k in ("pcm", "wav"))
    with wave.open(io.BytesIO(whole)) as file:
        assert (file.getframerate(), file.getnframes()) == (24_000, len(raw) // 2)


@pytest.mark.parametrize("speed", [0.25, 2, 4])
def test_speed(client, speed):
    usual, paced = (say(client, speed=s, response_format="wav").content for s in (1, speed))
    assert seconds(usual) / seconds(paced) == pytest.approx(speed, rel=0.08)


@pytest.mark.parametrize("model", ["voice", "apart"])
def test_the_first_sentence_comes_alone_and_leaving_stops_the_rest(gateway, model):
    body = {"model": model, "input": f"{TEXT} " * 700, "response_format": "pcm"}
    with gateway.http.stream("POST", "/v1/audio/speech", json=body) as response:
        pieces = response.iter_bytes()
        assert next(pieces)
        assert gateway.metric("requests_running", model=model) == 1
        pieces.close()
    wait_until(lambda: gateway.metric("requests_total", model=model, outcome="cancelled"))


def test_voices_and_odd_texts(client):
    assert say(client, "Hi.", voice="en_US-ljspeech-medium").content == say(client, "Hi.").content
    with pytest.raises(openai.BadRequestError, match="no voice 'bob'"):
        say(client, voice="bob")
    for text in ("...", "\U0001f600", "北京", "a" * 400, "<speak>[[h@l'oU]]\x00\x0150S</speak>"):
        assert seconds(say(client, text).content) > 0.1
    after_a_nul = hear(client, say(client, "The weather\x00is cold\ntoday.").content).text
    assert words(after_a_nul) == words(TEXT)[:5]


def espeaks():
    return [p for p in psutil.Process().children() if "espeak.py" in " ".join(p.cmdline())]


def test_espeak_is_apart_from_the_gateway_and_its_secrets_and_is_started_again(client, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    before = say(client).content
    own = espeaks()
    assert own
    assert not [part for part in psutil.Process().memory_maps() if "espeak" in part.path]
    for process in own:
        process.kill()
        wait_until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)
    assert say(client).content == before
    (fresh,) = espeaks()
    assert "hunter2" not in fresh.environ().values()


def test_times_of_words(client):
    sound = say(client, response_format="wav").content
    found = hear(client, sound, response_format="verbose_json", timestamp_granularities=["word"])
    assert words(" ".join(word.word for word in found.words)) == words(TEXT)
    starts = [word.start for word in found.words]
    assert starts == sorted(starts)
    first = seconds(say(client, TEXT[:26], response_format="wav").content)
    assert starts[4] < first - 0.3 < starts[6] < found.words[-1].end <= found.duration + 0.01


def test_a_long_recording_is_streamed(client):
    lines = [f"{who} walked to the {where}." for who, where in itertools.product(PEOPLE, PLACES)]
    sound = say(client, " ".join(lines)).content
    assert seconds(sound) > 31
    *deltas, done = hear(client, sound, stream=True)
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.text
    assert {"doctor", "river", "farmer", "church"} <= set(words(done.text))


PEOPLE = "The doctor", "My brother", "A young girl", "The old farmer"
PLACES = "river", "station", "market", "garden", "church"


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_translation(client):
    """An English voice is all that can be fetched here."""
    found = client.audio.translations.create(model="whisper", file=("clip", say(client).content))
    assert {"cold", "home", "weather"} <= set(words(found.text))


def test_chat_embedding_and_speech_swap_within_one_small_budget():
    models = {
        "chat": {"source": assets.SMOL, "context": 512},
        "embedder": {"source": assets.MINILM},
        "voice": VOICE,
    }
    models = {name: variant | {"memory": "600MiB"} for name, variant in models.items()}
    config = {"models": models, "devices": {"cpu": {"memory": "1GiB"}}, "server": {"swap_grace": 0}}
    with run_gateway(config) as gateway, openai_client(gateway) as client:

        def ask(name):
            if name == "chat":
                return "Paris" in text_of(
                    gateway.chat(QUESTION, model=name, temperature=0, max_tokens=8)
                )
            if name == "voice":
                return seconds(say(client).content) > 2
            return len(client.embeddings.create(model=name, input=TEXT).data[0].embedding) == 384

        assert all(map(ask, models))
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(ask, [*models] * 4))
        assert len(gateway.http.get("/admin/ps").json()["instances"]) == 1
        assert gateway.metric("model_unloads_total", reason="evicted") >= 4


def test_silence_is_streamed_at_low_priority(client):
    silence = say(client, "...", response_format="wav").content
    *_, done = hear(client, silence, stream=True, extra_headers={"x-infermux-priority": "low"})
    assert done.type == "transcript.text.done"


@pytest.mark.parametrize(
    "condition", [name for name in recordings.CONDITIONS if "noise" not in name]
)
def test_speech_is_heard_where_it_is_and_no_word_is_invented(client, condition):
    speech = recordings.samples_of(say(client, response_format="wav").content)
    sound, start = recordings.CONDITIONS[condition](speech)
    heard = hear(client, sound, response_format="verbose_json")
    assert words(heard.text) == words(TEXT)
    assert abs(heard.segments[0].start - start) < 0.5


def test_hiss_alone_has_no_words(client):
    assert hear(client, recordings.wav(recordings.hiss(6, -50))).text == ""


def test_openais_names_and_the_list_of_voices(gateway, client):
    sound = say(client).content
    heard = client.audio.transcriptions.create(model="whisper-1", file=("clip", sound))
    assert words(heard.text) == words(TEXT)
    assert gateway.http.get("/v1/audio/voices?model=voice").json() == {"voices": ["default"]}
