import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.media.arrays import pixels
from tests.media.support import BLUE, RED, WHITE, load, picture, refusal, saved, sound

MODES = {
    "JPEG": "RGB L CMYK",
    "PNG": "RGB RGBA P L LA 1",
    "WEBP": "RGB RGBA",
    "GIF": "P L",
    "BMP": "RGB RGBA P L 1",
    "TIFF": "RGB RGBA P PA L LA 1 CMYK YCbCr LAB",
    "AVIF": "RGB RGBA L",
}


def corner():
    """Wider than tall, and blue with a red top left."""
    image = Image.new("RGB", (48, 32), BLUE)
    image.paste(RED, (0, 0, 16, 16))
    return image


def assert_looks_like(media, expected):
    found, wanted = pixels(media), np.asarray(expected.convert("RGB"))
    assert (found.shape, found.dtype) == (wanted.shape, np.uint8)
    assert np.abs(found.astype(int) - wanted).mean() < 6


@pytest.mark.parametrize(("kind", "mode"), [(k, m) for k in MODES for m in MODES[k].split()])
def test_formats_and_modes(kind, mode):
    image = corner().convert(mode)
    media = load(saved(image, kind))
    assert_looks_like(media, image)
    with Image.open(io.BytesIO(media.data)) as result:
        assert (result.mode, result.get_format_mimetype()) == ("RGB", media.mime)
        assert result.format == ("JPEG" if kind == "JPEG" else "PNG")
        assert kind != "JPEG" or JpegImagePlugin.get_sampling(result) == 0


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_is_scaled(kind, dtype, white):
    image = Image.fromarray(np.array([[0, white * 0.2, white]]).astype(dtype))
    assert pixels(load(saved(image, kind)))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    upright = np.asarray(corner())
    flips = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored = [*flips, *(flip.transpose(1, 0, 2) for flip in flips)][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_looks_like(load(saved(Image.fromarray(stored), kind, exif=exif)), corner())


def test_damaged_exif_is_ignored():
    assert_looks_like(load(saved(corner(), "PNG", exif=b"Exif\0\0nonsense")), corner())


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF", "AVIF"])
def test_transparency_is_white(kind):
    image = corner().convert("RGBA")
    image.paste((0, 0, 0, 0), (16, 0, 48, 32))
    expected = corner()
    expected.paste(WHITE, (16, 0, 48, 32))
    assert_looks_like(load(saved(image, kind)), expected)


def test_partial_and_keyed_transparency():
    assert tuple(pixels(load(saved(Image.new("LA", (1, 1), (0, 51)))))[0, 0]) == (204,) * 3
    for mode, key in (("RGB", (0, 0, 0)), ("L", 0), ("P", 0), ("I;16", 0)):
        assert tuple(pixels(load(saved(Image.new(mode, (1, 1)), transparency=key)))[0, 0]) == WHITE


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_only_the_first_frame(kind):
    rest = [Image.new("RGB", corner().size, "green")]
    media = load(saved(corner(), kind, save_all=True, append_images=rest))
    assert_looks_like(media, corner())
    assert getattr(Image.open(io.BytesIO(media.data)), "n_frames", 1) == 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_metadata_is_stripped(kind):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = "private"
    text.add_text("note", "private")
    extras = dict.fromkeys(("comment", "xmp", "icc_profile"), b"private")
    data = saved(corner(), kind, exif=exif, pnginfo=text, **extras) + b"private"
    assert load(data) == load(saved(corner(), kind))


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + picture()[24:29]
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


def test_a_bomb_is_refused_before_it_is_decoded(monkeypatch):
    assert load(picture(), image_pixels=64)
    gif = saved(corner(), "GIF")
    # Pillow writes no tile tags, so two private ones are renumbered.
    tiff = saved(corner(), "TIFF", tiffinfo={65000: 16384, 65001: 16384})
    for private, tile in ((65000, 322), (65001, 323)):
        tiff = tiff.replace(struct.pack("<H", private), struct.pack("<H", tile), 1)
    bombs = [
        *(png_claiming(side, side) for side in (8000, 10_000, 60_000)),
        gif[:6] + b"\xff" * 4 + gif[10:],
        tiff,
    ]
    scans = saved(corner(), "JPEG", progressive=True)[:-2]
    scans += scans[scans.rindex(b"\xff\xda") :] * 1000 + b"\xff\xd9"
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for bomb in bombs:
        assert "limits.image_pixels" in refusal(RequestTooLarge, bomb)
    refusal(RequestTooLarge, picture(), image_pixels=63)
    assert "side" in refusal(MediaInvalid, png_claiming(1, 50_000_000))
    assert "scans" in refusal(MediaInvalid, scans)


def test_what_is_not_a_supported_image():
    others = [saved(corner(), kind) for kind in ("EPS", "PPM", "ICO", "PDF")]
    for data in (*others, b"<svg/>", sound(), picture()[:45], saved(corner(), "JPEG")[:-30]):
        assert "JPEG, PNG" in refusal(MediaInvalid, data)
