"""Images and sounds, from each dialect's request to the engine, with the tests' own servers."""

import base64
import io
import wave

import pytest
from PIL import Image

from infermux.media import fetch
from infermux.media.arrays import pixels
from infermux.sdk import Capabilities, Text, ToolResult
from tests.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, ok, post, raw_gateway
from tests.media.support import (
    BLUE,
    RED,
    WHITE,
    data_url,
    picture,
    redirect,
    saved,
    site,
    sound,
    untouched,
)
from tests.media.test_images import png_claiming
from tests.support import config_file, error_of, http_server, scripted, serving

LOCAL = {"allowed_domains": ["127.0.0.1"], "allowed_networks": ["127.0.0.1"]}


def image(path, url):
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url}
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    source = inline if url.startswith("data:") else {"type": "url", "url": url}
    return {"type": "image", "source": source}


def show(gateway, *urls, path=CHAT):
    turns = [{"role": "user", "content": [image(path, url) for url in urls]}]
    return post(gateway, path, **{"input" if path == RESPONSES else "messages": turns})


def show_as_result(gateway, url, path):
    text = {"type": "input_text" if path == RESPONSES else "text", "text": "A chart:"}
    parts, ask = [text, image(path, url)], {"role": "user", "content": "Look."}
    call = {"name": "view", "arguments": "{}"}
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "c", "output": parts}
        call |= {"type": "function_call", "call_id": "c"}
        return post(gateway, path, input=[ask, call, result])
    own = {"tool_calls": [{"id": "c", "function": call}]}
    result = {"role": "tool", "tool_call_id": "c", "content": parts}
    if path == MESSAGES:
        own = {"content": [{"type": "tool_use", "id": "c", "name": "view", "input": {}}]}
        block = {"type": "tool_result", "tool_use_id": "c", "content": parts}
        result = {"role": "user", "content": [block]}
    return post(gateway, path, messages=[ask, {"role": "assistant", **own}, result])


def colour(media, row=0, column=0):
    return pytest.approx(tuple(pixels(media)[row, column].tolist()), abs=8)


def rotated_jpeg():
    """Stored wide with a red left half, and meant to be seen tall with a red top."""
    stored, exif = Image.new("RGB", (64, 32), BLUE), Image.Exif()
    stored.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6
    return saved(stored, "JPEG", exif=exif)


@pytest.fixture(scope="module")
def served():
    with scripted(["Seen."], config={"media": LOCAL}) as pair:
        yield pair


@pytest.fixture(scope="module")
def refusing():
    """For requests that must all be refused before its model loads."""
    with scripted(config={"media": LOCAL}) as (gateway, engine):
        yield gateway
    assert not engine.loads


@pytest.mark.parametrize("path", DIALECTS)
def test_engines_get_upright_rgb_on_white(served, path):
    gateway, engine = served
    clear, webp = saved(Image.new("RGBA", (8, 8))), saved(Image.new("RGB", (8, 8), BLUE), "WEBP")
    assert ok(show(gateway, *map(data_url, (rotated_jpeg(), clear, webp)), path=path))
    found = engine.requests[-1].media()
    assert [pixels(media).shape for media in found] == [(64, 32, 3), (8, 8, 3), (8, 8, 3)]
    assert [colour(found[0], 0, -1), *map(colour, found[1:])] == [RED, WHITE, BLUE]
    assert {(media.link, media.base64) for media in found} == {(None, None)}


def test_stereo_webm_becomes_mono_at_the_models_rate(served):
    gateway, engine = served
    clip = sound("webm", "libopus")
    inline = {"data": base64.encodebytes(clip).decode(), "format": "mp3"}
    with http_server(lambda request: request.answer(200, clip)) as url:
        parts = [
            {"type": "input_audio", "input_audio": inline},
            {"type": "audio_url", "audio_url": {"url": url}},
        ]
        assert ok(post(gateway, messages=[{"role": "user", "content": parts}]))
    first, second = engine.requests[-1].media()
    with wave.open(io.BytesIO(first.data)) as heard:
        assert (heard.getnchannels(), heard.getframerate(), second) == (1, 16_000, first)


@pytest.mark.parametrize("path", DIALECTS)
def test_an_image_in_a_tool_result_is_fetched_once_and_reaches_the_engine(served, path):
    gateway, engine = served
    with site() as (url, seen):
        link = url.replace("cdn.test", "127.0.0.1")
        for source in (data_url(picture()), link, link):
            assert ok(show_as_result(gateway, source, path))
            (result,) = engine.requests[-1].messages[-1].parts
            assert isinstance(result, ToolResult)
            assert (result.parts[0], colour(result.parts[1])) == (Text("A chart:"), RED)
    assert len(seen) == 1


@pytest.mark.downloads
def test_the_model_sees_an_image_in_a_tool_result(tmp_path):
    with raw_gateway(tmp_path) as (gateway, engine):
        for path in DIALECTS:
            assert ok(show_as_result(gateway, data_url(picture(BLUE)), path))
    assert [colour(media) for job in engine.jobs for media in job.media] == [BLUE] * 3
    assert [sum(token < 0 for token in job.tokens) for job in engine.jobs] == [4] * 3


@pytest.mark.parametrize("path", DIALECTS)
def test_a_host_that_is_not_allowed_gets_no_connection(refusing, path):
    with untouched() as port, untouched() as allowed:
        url = f"http://localhost:{port}/a.png?token=hunter2"
        after_another = show(refusing, f"http://127.0.0.1:{allowed}/", url, path=path)
        with scripted(config={"media": LOCAL}) as (gateway, engine):
            ok(show_as_result(gateway, url, path))
    message = error_of(after_another, 400, "media_not_allowed")
    assert "'localhost'" in message
    assert "media.allowed_domains" in message
    assert "(media_not_allowed)" in (noted := str(engine.requests[0].messages))
    assert "hunter2" not in message + noted


def test_a_redirect_to_a_host_that_is_not_allowed(refusing):
    with untouched() as port, http_server(redirect(f"http://localhost:{port}/")) as url:
        assert "'localhost'" in error_of(show(refusing, url), 400, "media_not_allowed")


@pytest.mark.parametrize(
    "link",
    [
        "http://{0}\\@{0}/",
        "http://{0}/a\\b",
        "http://user@{0}/",
        "http://{0}/a\r\nx: y",
        "ht\ttp://{0}/",
        "http://{0}/\0",
        "ftp://{0}/",
    ],
)
def test_ambiguous_links(refusing, link):
    with untouched() as port:
        response = show(refusing, link.format(f"127.0.0.1:{port}"))
        assert "the link" in error_of(response, 400, "media_not_allowed")


def test_bombs_junk_and_missing_files(refusing):
    bomb = data_url(png_claiming(60_000, 60_000))
    assert "limits.image_pixels" in error_of(show(refusing, bomb), 413, "request_too_large")
    assert "messages[0]" in error_of(show(refusing, data_url(b"<svg/>")), 400, "media_invalid")
    with http_server(lambda request: request.answer(404)) as url:
        assert "404" in error_of(show(refusing, url), 400, "media_fetch_failed")


@pytest.mark.parametrize(
    ("media", "setting"),
    [({}, "allowed_domains"), ({"allowed_domains": ["all"]}, "allowed_networks")],
)
def test_loopback_is_closed_by_default_and_under_all(media, setting):
    with scripted(config={"media": media}) as (gateway, engine), untouched() as port:
        response = show(gateway, f"http://127.0.0.1:{port}/")
        assert f"media.{setting}" in error_of(response, 400, "media_not_allowed")
        assert gateway.metric("media_fetches_total", outcome="refused") == 1
    assert not engine.loads


def test_the_checked_address_is_the_one_dialled(monkeypatch):
    answers = ["127.0.0.1", "127.0.0.2"]

    async def resolve(host):
        return [answers.pop(0)]

    monkeypatch.setattr(fetch, "system_resolver", resolve)
    with (
        scripted(config={"media": LOCAL | {"allowed_domains": ["*.TEST"]}}) as (gateway, _),
        site() as (url, seen),
        untouched("127.0.0.2", int(url.rpartition(":")[2])),
    ):
        assert ok(show(gateway, f"{url}/first"))
        assert "127.0.0.2" in error_of(show(gateway, f"{url}/second"), 400, "media_not_allowed")
    assert [request.path for request in seen] == ["/first"]


def test_local_files_stay_under_their_folder(tmp_path):
    (shared := tmp_path / "pictures").mkdir()
    for folder in (shared, tmp_path):
        (folder / "a.png").write_bytes(picture())
    (shared / "link.png").symlink_to(tmp_path / "a.png")
    with scripted(config={"media": {"allowed_local_paths": [str(shared)]}}) as (gateway, _):
        assert ok(show(gateway, f"file://{shared}/a.png"))
        for name in ("link.png", "../a.png"):
            response = show(gateway, f"file://{shared}/{name}")
            assert "media.allowed_local_paths" in error_of(response, 400, "media_not_allowed")


@pytest.mark.parametrize("path", DIALECTS)
def test_a_model_that_cannot_see_is_not_loaded(path):
    with scripted(capabilities=Capabilities()) as (gateway, engine):
        error_of(show(gateway, data_url(picture()), path=path), 400, "unsupported_modality")
    assert not engine.loads


@pytest.mark.slow
def test_the_flag_replaces_the_configs_domains_and_a_server_gets_only_bytes(tmp_path, served):
    back, engine = served
    models = {"m": {"engine": "remote", "source": f"{back.url}/v1"}}
    config = config_file(tmp_path, models, media=LOCAL | {"allowed_domains": ["localhost"]})
    with (
        serving("--config", config, "--allowed-media-domains", "a.test, 127.0.0.1") as (front, _),
        site() as (url, seen),
        untouched() as port,
    ):
        assert ok(show(front, url.replace("cdn.test", "127.0.0.1")))
        error_of(show(front, f"http://localhost:{port}/"), 400, "media_not_allowed")
    assert (len(seen), colour(*engine.requests[-1].media())) == (1, RED)
