"""Any supported image to upright RGB on white, with no metadata."""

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
from infermux.core.request import Media
from infermux.media import child
from infermux.media.cache import Decoded, Extracted
from infermux.media.settings import check_decoded, check_items

# Pillow reads many more, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# A scan takes a few bytes to write and a pass over every pixel to read. Encoders use about ten.
MOST_SCANS = 1000
# Each row has a cost of its own, so a thin image takes far more memory than its pixels suggest.
LONGEST_SIDE = 65_535
_JPEG_OR_PNG = (b"\xff\xd8\xff", b"\x89PNG")
# A tag of TIFF, and its bits for a frame that is not a page.
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101

# Pillow warns of every oddity in a file, which would let a client write to the log.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Only the photo itself is wanted, and not its depth map or its thumbnails.
pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def load(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded | Extracted:
    """Engines read JPEG and PNG in this process anyway. Any other decoder runs in a child."""
    if data.startswith(_JPEG_OR_PNG):
        return decode(data, limits)
    return child.extract("images", data, limits, abandoned)


def decode(data: bytes, limits: MediaLimits) -> Decoded | Extracted:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.format == "TIFF":
                return _all_pages(image, data, limits)
            # A phone's JPEG has its depth map or its preview as a second frame.
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
            first = _current_frame(image, data, limits)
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


def _all_pages(image: Any, data: bytes, limits: MediaLimits) -> Decoded | Extracted:
    """A scanner or a fax puts a whole document in one TIFF."""
    pages: list[Decoded] = []
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        if number >= limits.document_pages:
            raise RequestTooLarge(
                f"the TIFF has more than {limits.document_pages:,} pages.",
                "Split it, or raise `limits.document_pages`.",
            )
        if number and image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
            continue
        check_items(len(pages) + 1, limits, "the TIFF's pages come to")
        check_decoded(sum(page.size for page in pages), limits)
        pages.append(_current_frame(frame, data, limits))
    whole = Extracted(tuple(page.media for page in pages), sum(page.size for page in pages))
    return whole if pages[1:] else pages[0]


def _current_frame(image: Image.Image, data: bytes, limits: MediaLimits) -> Decoded:
    _check_cost(image, data, limits)
    image.load()
    # Damaged EXIF is common, and no reason to refuse the picture.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return _encode(_on_white(image), lossy=image.format in ("JPEG", "MPO", "HEIF"))


def _check_cost(image: Image.Image, data: bytes, limits: MediaLimits) -> None:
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
    if max(image.size) > LONGEST_SIDE:
        raise MediaInvalid(f"the image has a side of over {LONGEST_SIDE:,} pixels.", "Crop it.")
    if image.info.get("progressive") and data.count(b"\xff\xda") > MOST_SCANS:
        raise MediaInvalid(f"the JPEG has more than {MOST_SCANS:,} scans.", "Save it again.")


def _too_many_pixels(limits: MediaLimits) -> RequestTooLarge:
    return RequestTooLarge(
        f"the image has more than {limits.image_pixels:,} pixels.",
        "Scale it down, or raise `limits.image_pixels`.",
    )


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which leaves nearly all of it white."""
    import numpy as np

    values = np.array(image, np.float32)
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    # 32-bit files don't say what white is, so take the first usual value that is enough.
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    peak = float(values.max())
    white = next((value for value in usual if value >= peak), peak)
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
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
    return Decoded(media, image.width * image.height * 3)


def _extracted(data: bytes, limits: MediaLimits) -> Extracted:
    # The stack of each thread would count against the memory limit.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    found = decode(data, limits)
    return Extracted(found.parts, found.size, found.left_out)


if __name__ == "__main__":
    sys.exit(child.serve(_extracted))
