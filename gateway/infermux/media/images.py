"""Converts any supported image to upright RGB on white, with no metadata."""

import contextlib
import io
import sys
import threading
import warnings
from typing import Any

import pi_heif
from msgspec import structs
from PIL import AvifImagePlugin, Image, ImageOps, ImageSequence, TiffImagePlugin

from infermux.core.errors import InfermuxError, MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child
from infermux.media.cache import Decoded
from infermux.media.settings import check_decoded, check_items

# Pillow reads many more formats, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# Each scan of a progressive JPEG takes a few bytes, but costs a pass over every pixel to decode.
# Encoders write about ten.
_MAX_JPEG_SCANS = 1000
# Each row has a fixed overhead, so a thin image takes far more memory than its pixels suggest.
_MAX_SIDE_PIXELS = 65_535
_JPEG_OR_PNG = (b"\xff\xd8\xff", b"\x89PNG")
# TIFF's NewSubfileType tag, and the bits of it that mark a frame that is not a page.
_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101

# Pillow warns of every oddity in a file, which would let a client write to the log.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Only the photo itself is wanted, and not its depth map or its thumbnails.
pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def load(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded:
    """Decode an image: in a child, unless it is JPEG or PNG, which engines read in-process too."""
    if data.startswith(_JPEG_OR_PNG):
        return decode(data, limits)
    return child.extract("images", data, limits, abandoned)


def decode(data: bytes, limits: MediaLimits) -> Decoded:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.format == "TIFF":
                return _decode_tiff(image, data, limits)
            # A phone's JPEG has its depth map or its preview as a second frame.
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
            first = _decode_frame(image, data, limits)
            return structs.replace(first, left_out=("image_frames",)) if is_animated else first
    except InfermuxError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(limits) from None
    # Pillow's readers raise almost anything on a damaged file.
    except Exception:
        raise MediaInvalid(
            "it is damaged, or not an image in a supported format.",
            "Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC.",
        ) from None


def _decode_tiff(image: Any, data: bytes, limits: MediaLimits) -> Decoded:
    """Decode every page of a TIFF. A scanner or a fax puts a whole document in one file."""
    pages: list[Text | Media] = []
    total_bytes = 0
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        if number >= limits.document_pages:
            raise RequestTooLarge(
                f"the TIFF has more than {limits.document_pages:,} pages.",
                "Split it, or raise `limits.document_pages`.",
            )
        if number and image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
            continue
        check_items(len(pages) + 1, limits, "the TIFF's pages come to")
        check_decoded(total_bytes, limits)
        page = _decode_frame(frame, data, limits)
        pages += page.parts
        total_bytes += page.unpacked_bytes
    return Decoded(tuple(pages), total_bytes)


def _decode_frame(image: Image.Image, data: bytes, limits: MediaLimits) -> Decoded:
    _check_decoding_cost(image, data, limits)
    image.load()
    # Damaged EXIF is common, and no reason to refuse the picture.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _encode(_on_white(image), lossy=image.format in ("JPEG", "MPO", "HEIF"))


def _check_decoding_cost(image: Image.Image, data: bytes, limits: MediaLimits) -> None:
    pixels = image.width * image.height
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # A tile is decoded whole, however small the image is.
        tile = [
            image.tag_v2.get(tag, 0)
            for tag in (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)
        ]
        pixels = max(pixels, int(tile[0]) * int(tile[1]))
    if pixels > limits.image_pixels:
        raise _too_many_pixels(limits)
    if max(image.size) > _MAX_SIDE_PIXELS:
        raise MediaInvalid(f"the image has a side of over {_MAX_SIDE_PIXELS:,} pixels.", "Crop it.")
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise MediaInvalid(f"the JPEG has more than {_MAX_JPEG_SCANS:,} scans.", "Save it again.")


def _too_many_pixels(limits: MediaLimits) -> RequestTooLarge:
    return RequestTooLarge(
        f"the image has more than {limits.image_pixels:,} pixels.",
        "Scale it down, or raise `limits.image_pixels`.",
    )


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bit(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow clips it at 255, which leaves nearly all of it white."""
    import numpy as np

    values = np.array(image, np.float32)
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    # 32-bit files don't say which value is white, so take the first usual one not below the peak.
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    peak = float(values.max())
    white = next((value for value in usual if value >= peak), peak)
    if isinstance(transparent := image.info.get("transparency"), int):
        values[values == transparent] = white
    values.clip(0, out=values)
    values *= 255 / white
    return Image.fromarray(values.round(out=values).astype(np.uint8))


def _encode(image: Image.Image, *, lossy: bool) -> Decoded:
    image.info = {}
    file = io.BytesIO()
    if lossy:
        image.save(file, "JPEG", quality=95, subsampling="4:4:4")
    else:
        image.save(file, "PNG", compress_level=1)
    media = Media("image", file.getvalue(), "image/jpeg" if lossy else "image/png")
    return Decoded((media,), image.width * image.height * 3)


if __name__ == "__main__":
    # The stack of each thread would count against the memory limit.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    sys.exit(child.serve(decode))
