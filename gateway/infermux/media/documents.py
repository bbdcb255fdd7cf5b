"""Decodes an attached file as a PDF, an image or text, by its content and not its stated type."""

import contextlib
import threading

from infermux.core.errors import MediaInvalid
from infermux.core.limits import MediaLimits
from infermux.core.request import Text
from infermux.media import child, images
from infermux.media.cache import Decoded


def decode(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded:
    # A PDF may have bytes before its header. %%EOF tells it from a text that mentions %PDF-.
    start = data.find(b"%PDF-", 0, 1024)
    if start == 0 or (start > 0 and b"%%EOF" in data[-1024:]):
        return child.extract("pdf", data, limits, abandoned)
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return Decoded((Text(data.decode("utf-8-sig")),), len(data))
    try:
        return images.load(data, limits, abandoned)
    except MediaInvalid:
        raise MediaInvalid(
            "it is damaged, or is not a PDF, an image or UTF-8 text.", "Save it as one of those."
        ) from None
