"""Decompressing request bodies a piece at a time, so that every limit on a body holds."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

from litestar.types import Receive

from infermux.core.errors import InvalidRequest, quote

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 2**18
# With these window bits, zlib detects a gzip or a zlib header.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")


def decompressing(receive: Receive, encoding: str) -> Receive:
    # Some clients name the character set here.
    if encoding in ("", "identity", "none") or encoding.startswith("utf"):
        return receive
    stream: Any = (
        zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_OR_ZLIB)
    )
    pieces: Iterator[bytes] = iter(())
    more, ended = True, False

    def decompressed(data: bytes) -> Iterator[bytes]:
        while not stream.eof and (piece := stream.decompress(data, _PIECE_BYTES)):
            yield piece
            data = getattr(stream, "unconsumed_tail", b"")

    def broken() -> InvalidRequest:
        cause = f"The body is not one whole {encoding} stream."
        return InvalidRequest(cause, "Correct its Content-Encoding.")

    async def receive_plain() -> Any:
        nonlocal pieces, more, ended
        if encoding not in _ENCODINGS:
            cause = f"The body's Content-Encoding is {quote(encoding)}."
            raise InvalidRequest(cause, "Use gzip, deflate, zstd or none.")
        while not ended:
            try:
                if piece := next(pieces, b""):
                    return {"type": "http.request", "body": piece, "more_body": True}
            except (zlib.error, zstd.ZstdError):
                more = False
            if ended := not more:
                if not stream.eof or stream.unused_data:
                    raise broken()
                return {"type": "http.request", "body": b"", "more_body": False}
            message: Any = await receive()
            if message["type"] != "http.request":
                return message
            if stream.eof and message.get("body"):
                raise broken()
            pieces, more = decompressed(message.get("body", b"")), message.get("more_body", False)
        return await receive()

    return receive_plain
