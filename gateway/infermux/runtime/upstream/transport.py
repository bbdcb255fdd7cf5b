"""An httpx transport over aiohttp.

httpx's own transport costs twice the CPU, and leaks connections when requests are cancelled.
pyreqwest's holds a reply back until it has 64 KiB, and cannot cancel before the headers arrive.
"""

import io
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import aiohttp
import httpx

from infermux.system.sockets import http_connector

CONNECT_SECONDS = 10
# Servers drop idle connections after as little as 5 s.
IDLE_SECONDS = 4


class StreamingTransport(httpx.AsyncBaseTransport):
    """Ignores proxies and redirects. `silence` is the longest wait for a byte, in seconds."""

    def __init__(self, silence: float, socket: Path | None = None) -> None:
        timeout = aiohttp.ClientTimeout(
            connect=CONNECT_SECONDS, sock_read=None if math.isinf(silence) else silence
        )
        self._pooled, self._fresh = (
            aiohttp.ClientSession(
                connector=connector,
                timeout=timeout,
                cookie_jar=aiohttp.DummyCookieJar(),
                # A server that compresses a stream holds its chunks back.
                headers={"accept-encoding": "identity"},
            )
            for connector in (
                http_connector(socket, limit=0, keepalive_timeout=IDLE_SECONDS),
                http_connector(socket, limit=0, force_close=True),
            )
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        try:
            try:
                response = await _send(self._pooled, request)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
                if isinstance(error, aiohttp.ClientConnectorError):
                    raise
                # llama-server, for one, closes a connection after a stream without saying so.
                response = await _send(self._fresh, request)
        except aiohttp.ClientError as error:
            raise httpx.TransportError(type(error).__name__) from error
        wait = response.headers.get("retry-after", "")
        headers = {"retry-after": wait} if wait.isascii() and wait.isprintable() and wait else None
        return httpx.Response(response.status, headers=headers, stream=_Body(response))

    def next_bytes(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        """A way to read a response, quicker than any of httpx's. It gives no bytes at the end."""
        assert isinstance(response.stream, _Body)
        return response.stream.read

    async def aclose(self) -> None:
        # Closing the pool waits for its connections, and a shutdown may cancel that.
        try:
            await self._pooled.close()
        finally:
            await self._fresh.close()


async def _send(session: aiohttp.ClientSession, request: httpx.Request) -> aiohttp.ClientResponse:
    return await session.request(
        request.method,
        str(request.url),
        headers=request.headers.multi_items(),
        # Not as bytes, which aiohttp warns of above a megabyte.
        data=io.BytesIO(request.content) if len(request.content) > 2**19 else request.content,
        allow_redirects=False,
    )


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except aiohttp.ClientError as error:
            raise httpx.TransportError(type(error).__name__) from error

    async def aclose(self) -> None:
        # This closes a connection whose reply is unfinished, which tells the server to stop.
        self._response.release()
