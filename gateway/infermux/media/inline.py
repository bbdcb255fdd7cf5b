"""Decodes media that arrives as base64, bare or in a data URL."""

import binascii
import hashlib
import re
from collections.abc import Iterator

from infermux.core.errors import MediaInvalid
from infermux.media.settings import check_size

# `str.encode` and base64 decoding hold the GIL, so long text is processed in chunks.
CHUNK_CHARACTERS = 2**20
_DATA_SCHEME = re.compile(r"\s{0,64}data:", re.I | re.A)
_BASE64_HEADER = re.compile(r"[^,]{0,1024}; ?base64,", re.I | re.A)
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/=_\r\n-]{40,}")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(text: str) -> bool:
    return _DATA_SCHEME.match(text) is not None


def is_bare(text: str) -> bool:
    """Whether `text` is bare base64 rather than a link. Every link has a colon or a dot."""
    return _BARE_BASE64.fullmatch(text, 0, 2048) is not None


def digest(text: str) -> bytes:
    """Hash the base64 in `text`, ignoring the media type that a data URL declares."""
    state = hashlib.sha256()
    for chunk in _chunks(text):
        state.update(chunk)
    return state.digest()


def decode(text: str, max_bytes: int) -> bytes:
    """Decode standard or URL-safe base64, with or without padding and line breaks."""
    decoded, size, rest, padded = [], 0, b"", False
    try:
        for raw in _chunks(text):
            chunk = raw.translate(_FROM_URL_SAFE, b" \t\r\n")
            body = chunk.rstrip(b"=")
            if b"=" in body or (padded and body):
                raise binascii.Error
            padded |= len(body) < len(chunk)
            rest += body
            size += len(body)
            check_size(size * 3 // 4, max_bytes)
            aligned = len(rest) - len(rest) % 4
            decoded.append(binascii.a2b_base64(rest[:aligned], strict_mode=True))
            rest = rest[aligned:]
        decoded.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error:
        raise MediaInvalid("it is not valid base64.", "Encode it again.") from None
    return b"".join(decoded)


def _chunks(text: str) -> Iterator[bytes]:
    start = 0
    if is_data_url(text):
        if not (header := _BASE64_HEADER.match(text)):
            raise MediaInvalid("the data URL is not base64.", "Write it as data:TYPE;base64,DATA.")
        start = header.end()
    for offset in range(start, len(text), CHUNK_CHARACTERS):
        yield text[offset : offset + CHUNK_CHARACTERS].encode("ascii", "replace")
