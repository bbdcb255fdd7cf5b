"""An attached file, whatever it says that it is: a PDF, an image or text."""

import contextlib
import threading

from infermux.core.errors import MediaInvalid
from infermux.core.limits import MediaLimits
from infermux.core.request import Text
from infermux.media import child, images
from infermux.media.cache import Decoded, Extracted


def decode(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded | Extracted:
    # Readers allow for other bytes before its header, but a text may only mention that.
    start = data.find(b"%PDF-", 0, 1024)
    if start == 0 or (start > 0 and b"%%EOF" in data[-1024:]):
        return child.extract("pdf", data, limits, abandoned)
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return Extracted((Text(data.decode("utf-8-sig")),), len(data))
    try:
        return images.load(data, limits, abandoned)
    except MediaInvalid:
        raise MediaInvalid(
            "it is damaged, or is not a PDF, an image or UTF-8 text.",
            "Save it as one of those.",
        ) from None
