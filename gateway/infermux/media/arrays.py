"""Decoded media as NumPy arrays, for in-process engines. `pixels` and `samples` block."""

import hashlib
import io
import wave
from typing import TYPE_CHECKING

from infermux.core.request import Media

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


# Vision encoders scale every image to far below the maximum, and some crash on a very thin one.
_MAX_SIDE_PIXELS = 4096
_MIN_SIDE_PIXELS = 32
_MAX_ASPECT_RATIO = 32


def encoder_pixels(media: Media) -> "NDArray[np.uint8]":
    """Return `pixels`, scaled and padded with white to a shape that any vision encoder accepts."""
    import numpy as np
    from PIL import Image

    image = Image.fromarray(pixels(media))
    longest = max(image.size)
    if (scale := min(max(longest, _MIN_SIDE_PIXELS), _MAX_SIDE_PIXELS) / longest) != 1:
        width, height = (max(round(side * scale), 1) for side in image.size)
        image = image.resize((width, height))
    min_side = max(_MIN_SIDE_PIXELS, max(image.size) // _MAX_ASPECT_RATIO)
    padding = [(0, max(min_side - side, 0)) for side in image.size[::-1]]
    return np.pad(np.asarray(image), [*padding, (0, 0)], constant_values=255)


def content_token(media: Media, part: int = 0) -> int:
    """Return a negative id, hashed from the content, that stands for the media among tokens."""
    digest = hashlib.sha256(media.data)
    digest.update(part.to_bytes(4) + media.cache_salt.encode())
    return -2 - int.from_bytes(digest.digest()[:7])


def pixels(media: Media) -> "NDArray[np.uint8]":
    """Return the image as RGB, shaped (height, width, 3)."""
    import numpy as np
    from PIL import Image

    with Image.open(io.BytesIO(media.data), formats=("PNG", "JPEG")) as image:
        return np.array(image if image.mode == "RGB" else image.convert("RGB"), np.uint8)


def samples(media: Media, rate: int = 16_000) -> "NDArray[np.float32]":
    """Return the audio as mono samples between -1 and 1, at `rate` samples a second."""
    import numpy as np

    with wave.open(io.BytesIO(media.data)) as file:
        source_rate = file.getframerate()
        values = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32)
    values /= 32768
    if rate == source_rate:
        return values

    import av

    from infermux.media.transcoder import resample

    source = av.AudioFrame.from_ndarray(values[None], format="flt", layout="mono")
    source.sample_rate = source_rate
    pieces = [frame.to_ndarray()[0] for frame in resample([source], "flt", rate)]
    # The resampler returns no frames for audio that is shorter than its filter.
    return np.concatenate([values[:0], *pieces], dtype=np.float32).clip(-1, 1)


def duration_seconds(media: Media) -> float:
    with wave.open(io.BytesIO(media.data)) as file:
        return float(file.getnframes() / file.getframerate())
