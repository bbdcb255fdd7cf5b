"""Speech and image generation: on an engine, through a second gateway, and from other servers."""

import base64
import io
import json
import threading

import av
import httpx
import pytest
from PIL import Image

from infermux.sdk import EngineFailed
from infermux.testing import run_gateway, wait_until
from tests.api.support import IMAGES, SPEECH, bearer, events, ok, post
from tests.media.support import picture, sound
from tests.support import error_of, http_server, openai_client, scripted


def front_of(url):
    return run_gateway({"models": {"m": {"source": f"{url}/v1", "options": {"model": "m"}}}})


@pytest.fixture(scope="module", params=["engine", "remote"])
def served(request):
    with scripted(["One.", "Two."]) as (back, engine), front_of(back.url) as front:
        yield back if request.param == "engine" else front, engine


def test_speech_through_the_official_client(served):
    gateway, engine = served
    with openai_client(gateway) as client:
        reply = client.audio.speech.create(model="m", input="Hi", voice="ash")
        assert (reply.content, reply.response.headers["content-type"]) == (
            b"One.Two.",
            "audio/mpeg",
        )
        client.audio.speech.create(
            model="m",
            input="Hi",
            voice={"id": "v"},
            speed=2,
            response_format="opus",
            instructions="Sad",
        )
    task = engine.tasks[-1]
    assert (task.voice, task.speed, task.format, task.instructions) == ("v", 2, "opus", "Sad")


def test_speech_as_events(served):
    *deltas, done = events(post(served[0], SPEECH, stream_format="sse").text.split("\n"))
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == b"One.Two."
    assert done["type"] == "speech.audio.done"


def test_speech_is_relayed_as_it_comes_and_stops_when_the_client_leaves():
    with scripted(["One.", threading.Event()]) as (back, engine), front_of(back.url) as front:
        with front.http.stream("POST", SPEECH, json={"input": "Hi"}) as response:
            assert next(response.iter_bytes()) == b"One."
        wait_until(lambda: not engine.active)


def test_half_a_file_is_not_taken_for_the_whole():
    with scripted(["One.", EngineFailed("It died.")]) as (gateway, engine):
        with pytest.raises(httpx.RemoteProtocolError):
            post(gateway, SPEECH)
        *_, last = events(post(gateway, SPEECH, stream_format="sse").text.split("\n"))
        assert last["error"]["code"] == "engine_failed"
        engine.script = [EngineFailed("It died.")]
        error_of(post(gateway, SPEECH), 502, "engine_failed")


def test_a_server_that_has_only_wav():
    wav = sound("wav", "pcm_f32le", 16_000, "mono")

    def handle(request):
        request.answer(*(200, wav) if request.command == "POST" else (404,))

    with http_server(handle) as url, front_of(url) as front:
        assert post(front, SPEECH, response_format="wav").content == wav
        assert len(post(front, SPEECH, response_format="pcm").content) == 24_000
        with av.open(io.BytesIO(post(front, SPEECH).content)) as file:
            assert file.format.name == "mp3"


def opened(text):
    with Image.open(io.BytesIO(base64.b64decode(text))) as image:
        return image.format, image.size, image.convert("L").getpixel((0, 0))


def test_images_through_the_official_client(served):
    gateway, engine = served
    more = {"seed": 5, "negative_prompt": "fur", "steps": 4, "guidance_scale": 0}
    with openai_client(gateway) as client:
        reply = client.images.generate(model="m", prompt="a", n=2, size="32X16", extra_body=more)
        assert [opened(item.b64_json) for item in reply.data] == [
            ("PNG", (32, 16), n) for n in (5, 6)
        ]
        task = engine.tasks[-1]
        assert (task.negative_prompt, task.steps, task.guidance) == ("fur", 4, 0)
        (event,) = client.images.generate(model="m", prompt="a", stream=True, output_format="webp")
        assert (opened(event.b64_json)[0], event.size) == ("WEBP", "8x8")
    linked = ok(post(gateway, IMAGES, response_format="url", output_format="jpeg"))["data"][0][
        "url"
    ]
    assert opened(linked.removeprefix("data:image/jpeg;base64,"))[0] == "JPEG"


def test_a_server_that_makes_one_image_at_a_time_and_of_one_size():
    seeds, made = [], {"b64_json": base64.b64encode(picture()).decode()}

    def handle(request):
        if size := int(request.headers.get("content-length", 0)):
            seeds.append(json.loads(request.rfile.read(size)).get("seed"))
        request.answer(200, {"data": [made]})

    with http_server(handle) as url, front_of(url) as front:
        assert (len(ok(post(front, IMAGES, n=3, seed=1))["data"]), seeds) == (3, [1, 2, 3])
        assert "8x8" in error_of(post(front, IMAGES, size="64x64"), 400, "invalid_request")
        made = {"url": f"{url}/a.png"}
        assert "b64_json" in error_of(post(front, IMAGES), 502, "engine_failed")


@pytest.mark.parametrize(
    ("path", "fields", "says"),
    [
        (SPEECH, {"input": " "}, "`input`"),
        (SPEECH, {"input": "a" * 50_001}, "`limits.speech_characters`"),
        (SPEECH, {"speed": 5}, "`speed`"),
        (SPEECH, {"response_format": "midi"}, "`response_format`"),
        (IMAGES, {"prompt": ""}, "`prompt`"),
        (IMAGES, {"size": "big"}, "1024x768"),
        (IMAGES, {"size": "4096x4096"}, "`limits.generated_pixels`"),
        (IMAGES, {"n": 11}, "`limits.images`"),
        (IMAGES, {"steps": 151}, "`limits.image_steps`"),
        (IMAGES, {"background": "transparent"}, "opaque"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(served, path, fields, says):
    assert says in error_of(post(served[0], path, **fields), 400, "invalid_request")


@pytest.mark.parametrize(("path", "api"), [(SPEECH, "speech"), (IMAGES, "images")])
def test_keys_metrics_and_the_list_of_requests(path, api):
    keys = {"api_keys": [{"key": "k", "models": ["other"]}], "admin_keys": ["admin"]}
    with scripted(config={"server": keys}) as (gateway, _):
        error_of(post(gateway, path), 401, "invalid_api_key")
        error_of(post(gateway, path, bearer("k"), model="m"), 403, "forbidden")
        gateway.http.headers.update(bearer("admin"))
        assert post(gateway, path).status_code == 200
        wait_until(lambda: gateway.metric("requests_total", api=api, outcome="ok"))
        assert f'"api":"{api}"' in gateway.http.get("/admin/requests").text
