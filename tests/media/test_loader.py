import asyncio
import base64
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infermux.core.errors import (
    ConfigError,
    InfermuxError,
    MediaInvalid,
    MediaNotAllowed,
    RequestTooLarge,
    ShuttingDown,
)
from infermux.core.request import Media
from infermux.media import images, inline
from infermux.media.arrays import pixels
from infermux.media.cache import ENTRY_OVERHEAD_BYTES, ERROR_TTL_SECONDS, Decoded, MediaCache
from infermux.media.loader import DECODER_THREADS, MAX_ITEMS_AT_ONCE, MediaSource
from infermux.system import loop
from tests.media.support import (
    BLUE,
    RED,
    config,
    data_url,
    load,
    load_all,
    opened,
    picture,
    redirect,
    refusal,
    site,
    source,
)


@pytest.fixture
def decodes(monkeypatch):
    """Record the thread on which each image is decoded."""
    threads, decode = [], images.decode

    def counted(*arguments):
        threads.append(threading.current_thread())
        return decode(*arguments)

    monkeypatch.setattr(images, "decode", counted)
    return threads


def test_every_way_to_send_the_same_bytes():
    text = base64.encodebytes(picture()).decode().rstrip("=\n")
    values = [
        picture(),
        data_url(picture(), "audio/wav"),
        f" DATA:;charset=utf-8;BASE64,{text}",
        MediaSource("image", "field", base64=text),
        MediaSource("image", "field", base64=data_url(picture())),
    ]
    assert len(set(load_all(values, cache=0))) == 1


@settings(max_examples=50)
@given(st.binary(max_size=60), st.integers(1, 20), st.booleans(), st.booleans())
def test_base64_in_pieces(data, piece, padded, url_safe):
    text = (base64.urlsafe_b64encode if url_safe else base64.b64encode)(data).decode()
    text = "\r\n".join(text[at : at + 7] for at in range(0, len(text), 7))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inline, "CHUNK_CHARACTERS", piece)
        assert inline.decode(text if padded else text.replace("=", ""), len(data)) == data
        with pytest.raises(RequestTooLarge):
            inline.decode(text + "\n", len(data) - 1)
        with pytest.raises(MediaInvalid):
            inline.decode("QQ==" + text + "QQ", 100)


@pytest.mark.parametrize(
    "value", [b"", "data:", "data:image/png,abc", *(f"data:;base64,{t}" for t in ("", "A", "é!!!"))]
)
def test_empty_or_not_base64(value):
    refusal(MediaInvalid, value)


def test_limits_of_a_request():
    for value in (picture(), data_url(picture())):
        assert load(value, media_size=len(picture()))
        assert "limits.media_size" in refusal(RequestTooLarge, value, media_size=len(picture()) - 1)
    assert len(load_all([picture()] * 3, media_items=3, media_decoded=3 * 8 * 8 * 3)) == 3
    for key, limit in (("media_items", 3), ("media_decoded", 3 * 8 * 8 * 3)):
        with pytest.raises(RequestTooLarge, match=f"limits.{key}"):
            load_all([picture()] * 4, **{key: limit})


def test_an_error_names_its_own_field():
    with pytest.raises(MediaInvalid, match=r"^`second`: "):
        load_all([picture(), MediaSource("audio", "second", data=picture())])


def test_items_keep_their_order_and_a_few_are_fetched_at_once():
    together = threading.Barrier(MAX_ITEMS_AT_ONCE, timeout=60)

    def handle(request):
        together.wait()
        request.answer(200, picture((int(request.path[1:]), 0, 0)))

    order = [*range(2 * MAX_ITEMS_AT_ONCE), 0, 1]
    with site(handle) as (url, seen):
        loaded = load_all([f"{url}/{n}" for n in order], cache=0)
    assert [pixels(media)[0, 0, 0] for media in loaded] == order
    assert len(seen) == 2 * MAX_ITEMS_AT_ONCE


@pytest.mark.parametrize(
    ("keys", "outcomes", "decoded"),
    [
        ({}, ["fetched", "cached"], 2),
        ({"cache_time": 0}, ["fetched", "fetched"], 2),
        ({"cache": 0}, ["fetched", "fetched"], 4),
    ],
)
def test_a_second_turn(decodes, keys, outcomes, decoded):
    reported = []

    async def run(url):
        async with opened(on_fetch=reported.append, **keys) as loader:
            sources = [source(url), source(data_url(picture(BLUE)))]
            assert await loader.load(sources) == await loader.load(sources)

    with site() as (url, seen):
        loop.run(run(url))
    assert (reported, len(seen), len(decodes)) == (outcomes, outcomes.count("fetched"), decoded)
    assert threading.main_thread() not in decodes


def test_failures_are_reported():
    reported = []
    with site(lambda request: request.answer(int(request.path[1:]), picture())) as (url, _):
        for path, keys in ((200, {"allowed_domains": ()}), (200, {"media_size": 1}), (500, {})):
            refusal(InfermuxError, f"{url}/{path}", on_fetch=reported.append, **keys)
    assert reported == ["refused", "too_large", "failed"]


@pytest.mark.parametrize(
    "narrower",
    [
        {"allowed_domains": ("cdn.test",)},
        {"allowed_networks": ()},
        {"max_redirects": 0},
        {"image_pixels": 1},
    ],
)
@pytest.mark.parametrize("midway", [False, True])
def test_nothing_cached_outlives_the_rules_that_allowed_it(narrower, midway):
    wide = {"allowed_domains": ("*.test",)}

    async def run(url, seen):
        async with opened(**wide) as loader:
            first = asyncio.create_task(loader.load([source(url)]))
            await asyncio.sleep(0)
            if not midway:
                await first
                loader.configure(*config(**wide))
                with pytest.raises(ConfigError):
                    loader.configure(*config(allowed_networks=("lan",)))
                await loader.load([source(url)])
                assert len(seen) == 1
            loader.configure(*config(**wide | narrower))
            await first
            with pytest.raises(InfermuxError, match=next(iter(narrower))):
                await loader.load([source(url)])

    with site() as (end, seen), site(redirect(end.replace("cdn", "other"))) as (url, _):
        loop.run(run(url, seen))


def test_a_file_is_checked_and_read_every_time(tmp_path):
    file = tmp_path / "a.png"

    async def run():
        async with opened(allowed_local_paths=(str(tmp_path),)) as loader:
            for colour in (RED, BLUE):
                file.write_bytes(picture(colour))
                (media,) = await loader.load([source(file.as_uri())])
                assert tuple(pixels(media)[0, 0]) == colour
            loader.configure(*config())
            with pytest.raises(MediaNotAllowed):
                await loader.load([source(file.as_uri())])
        with pytest.raises(ShuttingDown):
            await loader.load([source(picture())])

    loop.run(run())


def test_busy_decoders_hold_up_only_new_media(monkeypatch):
    started, release, calls = threading.Semaphore(0), threading.Event(), []

    def stuck(data, limits, abandoned):
        calls.append(data)
        started.release()
        release.wait(60)

    async def run():
        async with opened() as loader:
            known = await loader.load([source(picture())])
            monkeypatch.setattr(images, "load", stuck)
            task = asyncio.create_task(loader.load([source(bytes([n])) for n in range(20)]))
            for _ in range(DECODER_THREADS):
                assert await asyncio.to_thread(started.acquire, timeout=60)
            assert await loader.load([source(picture())]) == known
            task.cancel()
            await asyncio.wait([task])
            release.set()

    loop.run(run())
    assert len(calls) == DECODER_THREADS


def test_the_cache_drops_what_is_oldest_or_expired():
    now = 0
    cache = MediaCache(3 * (1000 + ENTRY_OVERHEAD_BYTES), lambda: now)
    item = Decoded((Media("image", bytes(1000)),), 1)
    for key in "abcc":
        cache.put(key, item)
    cache.get("a")
    cache.alias("link", "a", 10)
    cache.put("huge", Decoded((Media("image", bytes(9000)),), 1))
    assert [key for key in ("a", "b", "c", "huge", "link") if cache.get(key)] == ["a", "c", "link"]
    cache.put("damaged", refusal := MediaInvalid("It is damaged."))
    now = 10
    assert (cache.get("link"), cache.get("damaged")) == (None, refusal)
    now = ERROR_TTL_SECONDS
    assert not cache.get("damaged")


def test_heavy_libraries_wait_for_their_first_use():
    code = (
        "import sys, infermux.media.loader, infermux.media.arrays;"
        "assert not {'PIL', 'av', 'numpy', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
