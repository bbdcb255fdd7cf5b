"""People's own files: PDFs, videos, and a phone's photos and recordings."""

import random
import threading

import numpy as np
import pytest
from PIL import Image

from infermux.core.errors import MediaInvalid, MediaNotAllowed, RequestTooLarge
from infermux.media import child
from infermux.media.arrays import duration_seconds, pixels
from infermux.sdk import Text
from infermux.system import loop
from tests import assets
from tests.media.files import BLANK, FORM, SCAN, pdf, video
from tests.media.support import BLUE, RED, load, opened, picture, refusal, saved, sound, source

COLOURS = {"red": RED, "blue": BLUE}


def colour(values):
    return min(COLOURS, key=lambda name: np.abs(values.mean(axis=(0, 1)) - COLOURS[name]).sum())


def parts(value, modality="document", **keys):
    async def run():
        async with opened(**keys) as loader:
            return (await loader.load_parts([source(value, modality)]))[0]

    return loop.run(run())


def read(value, modality="document", **keys):
    found = parts(value, modality, **keys)
    return [part.text if isinstance(part, Text) else colour(pixels(part)) for part in found]


def test_a_pdf_is_its_text_and_a_picture_of_each_page_that_has_none():
    assert read(pdf("Grüße, \\(all\\)", BLANK, SCAN, FORM)) == [
        "[Page 1 of 4]\nGrüße, (all)\n\n[Page 2 of 4]\n\n[Page 3 of 4]",
        "red",
        "[Page 4 of 4]\nTyped in",
    ]


@pytest.mark.parametrize(("keys", "side"), [({}, 1600), ({"image_pixels": 10_000}, 100)])
def test_a_page_is_drawn_at_one_size_however_large_it_is(keys, side):
    _, page = parts(pdf(SCAN, side=14_000), **keys)
    assert pixels(page).shape[:2] == pytest.approx((side, side), abs=1)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\xef\xbb\xbf" + pdf("Hi"), "[Page 1 of 1]\nHi"),
        ("\ufeffA file starts with %PDF-1.4, é".encode(), "A file starts with %PDF-1.4, é"),
        (picture(BLUE), "blue"),
    ],
    ids=["pdf", "text", "image"],
)
def test_the_bytes_say_what_a_file_is(data, expected):
    assert read(data) == [expected]


@pytest.mark.parametrize(
    ("data", "keys", "kind", "says"),
    [
        (pdf("Hi", locked=True), {}, MediaInvalid, "encrypted"),
        (pdf("Hi")[:200], {}, MediaInvalid, "damaged"),
        (pdf(), {}, MediaInvalid, "no pages"),
        (pdf(*"abc"), {"document_pages": 2}, RequestTooLarge, "`limits.document_pages`"),
        (pdf(SCAN, SCAN), {"media_items": 1}, RequestTooLarge, "`limits.media_items`"),
        (pdf(SCAN), {"media_decoded": 1000}, RequestTooLarge, "`limits.media_decoded`"),
        (pdf("Hi"), {"media_size": 100}, RequestTooLarge, "`limits.media_size`"),
        (b"PK\x03\x04\x00", {}, MediaInvalid, "not a PDF"),
        ("é".encode("utf-16"), {}, MediaInvalid, "UTF-8"),
        ("https://other.test/a.pdf", {}, MediaNotAllowed, "allowed_domains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, keys, kind, says):
    assert says in refusal(kind, data, "document", **keys)


def test_a_refused_file_is_not_read_again(monkeypatch):
    runs, real = [], child.run
    monkeypatch.setattr(child, "run", lambda *given: runs.append(given) or real(*given))

    async def run():
        async with opened() as loader:
            for _ in range(2):
                with pytest.raises(MediaInvalid, match="encrypted"):
                    await loader.load_parts([source(pdf("Hi", locked=True), "document")])

    loop.run(run())
    assert len(runs) == 1


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"container": "mov", "codec": "libx265"},
        {"container": "webm", "codec": "libvpx", "live": "1"},
        {"container": "avi", "codec": "mpeg4"},
        {"container": "gif", "codec": "gif"},
    ],
    ids=str,
)
def test_a_video_is_its_frames_with_their_times(kind):
    assert read(video(RED, RED, BLUE, RED, **kind), "video") == [
        "[A video of 4.0 s, as frames]",
        *("[At 0.5 s]", "red", "[At 1.5 s]", "red", "[At 2.5 s]", "blue", "[At 3.5 s]", "red"),
    ]


def test_a_long_video_is_sampled_from_end_to_end():
    found = read(video(*[RED] * 20, *[BLUE] * 10), "video", video_frames=3)[1:]
    assert found == ["[At 5.0 s]", "red", "[At 15.0 s]", "red", "[At 25.0 s]", "blue"]


def test_frames_are_upright_and_small():
    frame = parts(video(RED, size=(1536, 512), rotation=90), "video")[-1]
    assert pixels(frame).shape == (768, 256, 3)


def test_a_bad_video_is_refused():
    whole = video(RED, BLUE)
    for data in (whole[: len(whole) // 2], sound("mp4", "aac"), b"#EXTM3U\nfile:///a.ts\n"):
        assert "not a video" in refusal(MediaInvalid, data, "video")
    assert "image_pixels" in refusal(RequestTooLarge, whole, "video", image_pixels=1000)


@pytest.mark.downloads
def test_a_heic_photo_in_tiles_and_on_its_side():
    image = Image.new("RGB", (256, 128), RED)
    image.paste(BLUE, (128, 0, 256, 128))
    photo = assets.heic(saved(image), orientation=6)
    found = pixels(load(photo))
    assert (found.shape, colour(found[:120]), colour(found[136:])) == ((256, 128, 3), "red", "blue")
    assert "damaged" in refusal(MediaInvalid, photo[:-60])
    assert "image_pixels" in refusal(RequestTooLarge, photo, image_pixels=20_000)


def amr(magic, size):
    """Fifty frames of noise, since there is no encoder."""
    noise = random.Random(0)
    return magic + b"".join(b"\x04" + noise.randbytes(size) for _ in range(50))


@pytest.mark.parametrize(
    "data",
    [
        amr(b"#!AMR\n", 12),
        amr(b"#!AMR-WB\n", 17),
        *(sound("caf", codec, seconds=1) for codec in ("pcm_s16be", "alac", "adpcm_ima_qt")),
    ],
    ids=["amr", "amr-wb", "caf", "caf-alac", "caf-ima4"],
)
def test_a_phones_recordings(data):
    assert duration_seconds(load(data, "audio")) == pytest.approx(1, abs=0.05)


def test_a_decoder_gets_no_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    shown = "import os; print(os.environ.get('HF_TOKEN'), 'PATH' in os.environ, end='')"
    assert child.run(["-c", shown], b"", threading.Event()) == (0, b"None True")
