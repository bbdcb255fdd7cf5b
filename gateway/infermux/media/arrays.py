"""Loaded media as arrays, for engines in this process. `pixels` and `samples` block."""

import hashlib
import io
import wave
from typing import TYPE_CHECKING

from infermux.core.request import Media

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


# Encoders scale every image to far less than this, and some crash on a sliver.
_LONGEST_SIDE, _SHORTEST_SIDE, _MOST_ASPECT = 4096, 32, 32


def encoder_pixels(media: Media) -> "NDArray[np.uint8]":
    """`pixels` in a shape that any vision encoder takes: not huge, not tiny, and not a sliver."""
    import numpy as np
    from PIL import Image

    image = Image.fromarray(pixels(media))
    longest = max(image.size)
    if (scale := min(max(longest, _SHORTEST_SIDE), _LONGEST_SIDE) / longest) != 1:
        width, height = (max(round(side * scale), 1) for side in image.size)
        image = image.resize((width, height))
    least = max(_SHORTEST_SIDE, max(image.size) // _MOST_ASPECT)
    missing = [(0, max(least - side, 0)) for side in image.size[::-1]]
    return np.pad(np.asarray(image), [*missing, (0, 0)], constant_values=255)


def content_token(media: Media, part: int = 0) -> int:
    """A negative number that follows from the content, to stand for it among tokens."""
    digest = hashlib.sha256(media.data)
    digest.update(part.to_bytes(4) + media.cache_salt.encode())
    return -2 - int.from_bytes(digest.digest()[:7])


def pixels(media: Media) -> "NDArray[np.uint8]":
    """RGB, shaped (height, width, 3)."""
    import numpy as np
    from PIL import Image

    with Image.open(io.BytesIO(media.data), formats=("PNG", "JPEG")) as image:
        return np.array(image if image.mode == "RGB" else image.convert("RGB"), np.uint8)


def samples(media: Media, rate: int = 16_000) -> "NDArray[np.float32]":
    """Mono, between -1 and 1."""
    import numpy as np

    with wave.open(io.BytesIO(media.data)) as file:
        own_rate = file.getframerate()
        values = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32)
    values /= 32768
    if rate == own_rate:
        return values

    import av

    from infermux.media.transcoder import resample

    whole = av.AudioFrame.from_ndarray(values[None], format="flt", layout="mono")
    whole.sample_rate = own_rate
    pieces = [frame.to_ndarray()[0] for frame in resample([whole], "flt", rate)]
    # Too few samples to fill the filter come out as none.
    return np.concatenate([values[:0], *pieces], dtype=np.float32).clip(-1, 1)


def seconds(media: Media) -> float:
    with wave.open(io.BytesIO(media.data)) as file:
        return float(file.getnframes() / file.getframerate())
