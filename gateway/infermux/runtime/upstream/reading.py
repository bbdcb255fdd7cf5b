"""Reading a server's HTTP response, within limits."""

import codecs
import re
from collections.abc import AsyncIterator

import httpx

from infermux.core.errors import EngineFailed

_MAX_DOCUMENT_BYTES = 64 * 2**20
_HTML = re.compile(
    rb"\s{0,200}<(!doctype|!--|html|head|body|meta|title|script|div|\?xml)", re.IGNORECASE
)


def safe_header(response: httpx.Response, name: str) -> str:
    """Return a header's value, or "" if it is missing or not safe to pass on to a client."""
    # `headers.get` would first decode every header, to find their encoding.
    found = (value for key, value in response.headers.raw if key.lower() == name.encode())
    value = next(found, b"").decode("latin-1")
    return value if value.isascii() and value.isprintable() else ""


async def read_body(chunks: AsyncIterator[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > _MAX_DOCUMENT_BYTES:
            raise EngineFailed("The server sent a document of over 64 MiB.", "Check its log.")
    return bytes(body)


async def read_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield each line that is not blank."""
    rest = b""
    async for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        if len(rest) > _MAX_DOCUMENT_BYTES:
            raise EngineFailed("The server sent a line of over 64 MiB.", "Check its log.")
        for line in filter(bytes.strip, whole):
            yield line
    if rest.strip():
        yield rest


def refuse_html(start: bytes) -> bytes:
    """Return the start of a body without any byte order mark. Raises if it is a web page."""
    start = start.removeprefix(codecs.BOM_UTF8)
    if _HTML.match(start):
        raise EngineFailed(
            "The model's server answered with an HTML page, and not as an API.",
            "Check that `source` is its OpenAI base URL, with no sign-in page in front of it.",
        )
    return start
