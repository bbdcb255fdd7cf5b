"""Mutated input may raise only our own errors. Links are parsed and checked, never fetched."""

import contextlib
import random
import threading

import pytest
from PIL import Image

from infermux.core.errors import InfermuxError
from infermux.core.limits import MediaLimits
from infermux.media import audio, child, images, inline
from infermux.media.arrays import duration_seconds, pixels
from infermux.media.links import WebLink, parse_link
from infermux.media.policy import MediaPolicy
from infermux.media.settings import MediaSettings
from tests import assets
from tests.media import files
from tests.media.support import data_url, picture, saved, sound

ROUNDS = 100
LIMITS = MediaLimits(image_pixels=100_000, audio_duration=2)
TEXT = [*"@:/\\[]%.?#=,; *\0\n09xé\u3002\u200d\ud800\U0001f600", "::", "%ff", "xn--", "a" * 70]
BYTES = [*(bytes([n]) for n in range(0, 256, 5)), b"\0" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff"]


def mutations(seed, pieces, count):
    rng = random.Random(0)
    for _ in range(count):
        value = seed
        for _ in range(rng.randint(1, 4)):
            # Most of a format's structure is near its start.
            at, piece = int(rng.random() ** 2 * len(value)), rng.choice(pieces)
            dropped = rng.choices([len(piece), 0, 8, len(value)], [12, 2, 2, 1])[0]
            value = value[:at] + piece + value[at + dropped :]
        yield value


@pytest.mark.parametrize(
    "seed", ["https://a.bücher.test:8443/a?b#c", "http://[::ffff:10.0.0.1]:80/", "file://{}/a%20b"]
)
def test_links(seed, tmp_path):
    policy = MediaPolicy(
        MediaSettings(allowed_domains=("all",), allowed_local_paths=(str(tmp_path),))
    )
    for text in mutations(seed.format(tmp_path), TEXT, 10 * ROUNDS):
        with contextlib.suppress(InfermuxError):
            link = parse_link(text)
            policy.check_host(link.host) if isinstance(link, WebLink) else policy.locate(link)
        with contextlib.suppress(InfermuxError):
            parse_link("http://a.test/b").follow(text)
        with contextlib.suppress(InfermuxError):
            MediaPolicy(
                MediaSettings(allowed_domains=(text[7:22],), allowed_networks=(text[8:23],))
            )


def test_data_urls():
    for text in mutations(data_url(picture()), TEXT, 10 * ROUNDS):
        with contextlib.suppress(InfermuxError):
            inline.digest(text)
            inline.decode(text, 1000)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.downloads] * (kind == "HEIF"))
        for kind in images.FORMATS
    ],
)
def test_images(kind):
    image = Image.radial_gradient("L").resize((16, 16)).convert("RGB")
    seed = assets.heic(saved(image)) if kind == "HEIF" else saved(image, kind)
    for data in mutations(seed, BYTES, ROUNDS):
        with contextlib.suppress(InfermuxError):
            assert pixels(images.decode(data, LIMITS).parts[0]).shape[2] == 3


@pytest.mark.parametrize(
    "recipe",
    ["wav pcm_s16le", "mp3 libmp3lame", "flac flac", "ogg libopus", "ipod aac", "webm libopus"],
)
@pytest.mark.slow
def test_audio(recipe):
    # Each example starts a process, so there are few.
    for data in mutations(sound(*recipe.split(), 8000, seconds=0.05), BYTES, ROUNDS // 25):
        with contextlib.suppress(InfermuxError):
            assert duration_seconds(audio.decode(data, LIMITS, threading.Event()).parts[0]) > 0


@pytest.mark.parametrize("kind", ["pdf", "video"])
@pytest.mark.slow
def test_pdfs_and_videos(kind):
    seed = files.pdf("Hi", files.SCAN) if kind == "pdf" else files.video("red")
    for data in mutations(seed, BYTES, ROUNDS // 12):
        with contextlib.suppress(InfermuxError):
            assert child.extract(kind, data, LIMITS, threading.Event()).parts
