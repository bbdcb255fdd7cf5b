"""Media that arrives as base64, bare or in a data URL."""

import binascii
import hashlib
import re
from collections.abc import Iterator

from infermux.core.errors import MediaInvalid
from infermux.media.settings import check_size

# Encoding and base64 hold the interpreter's lock, so long text is taken a piece at a time.
PIECE = 2**20
_SCHEME = re.compile(r"\s{0,64}data:", re.I | re.A)
_HEADER = re.compile(r"[^,]{0,1024}; ?base64,", re.I | re.A)
_BARE = re.compile(r"[A-Za-z0-9+/=_\r\n-]{40,}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def is_bare(text: str) -> bool:
    """Whether a client put base64 alone where a link belongs. Every link has a colon or a dot."""
    return _BARE.fullmatch(text, 0, 2048) is not None


def digest(text: str) -> bytes:
    """Identifies the base64 in `text`, whatever type it declares."""
    state = hashlib.sha256()
    for piece in _pieces(text):
        state.update(piece)
    return state.digest()


def decode(text: str, limit: int) -> bytes:
    """Takes either alphabet, with or without padding and line breaks."""
    decoded, size, rest, padded = [], 0, b"", False
    try:
        for raw in _pieces(text):
            piece = raw.translate(_URL_SAFE, b" \t\r\n")
            body = piece.rstrip(b"=")
            if b"=" in body or (padded and body):
                raise binascii.Error
            padded |= len(body) < len(piece)
            rest += body
            size += len(body)
            check_size(size * 3 // 4, limit)
            whole = len(rest) - len(rest) % 4
            decoded.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        decoded.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error:
        raise MediaInvalid("it is not valid base64.", "Encode it again.") from None
    return b"".join(decoded)


def _pieces(text: str) -> Iterator[bytes]:
    start = 0
    if is_data_url(text):
        if not (header := _HEADER.match(text)):
            raise MediaInvalid("the data URL is not base64.", "Write it as data:TYPE;base64,DATA.")
        start = header.end()
    for offset in range(start, len(text), PIECE):
        yield text[offset : offset + PIECE].encode("ascii", "replace")
