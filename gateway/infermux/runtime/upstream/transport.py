"""An httpx transport over aiohttp.

httpx's own transport costs twice the CPU, and leaks connections when requests are cancelled.
pyreqwest's holds a reply back until it has 64 KiB, and cannot cancel before the headers arrive.
"""

import asyncio
import contextlib
import io
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from infermux.core.record import LEFT_OUT_HEADER
from infermux.system.sockets import http_connector

CONNECT_SECONDS = 10
# Servers drop idle connections after as little as 5 s.
IDLE_SECONDS = 4
# A round trip.
_AT_ONCE_SECONDS = 0.25
_END_SECONDS = 0.5
_READ_HEADERS = ("retry-after", LEFT_OUT_HEADER)


class StreamingTransport(httpx.AsyncBaseTransport):
    """Ignores proxies and redirects. `silence` is the longest wait for a byte, in seconds."""

    def __init__(self, silence: float, socket: Path | None = None) -> None:
        self._silence = None if math.isinf(silence) else silence
        timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=self._silence)
        reuse = aiohttp.TraceConfig()
        reuse.on_connection_reuseconn.append(_note_reuse)
        self._pooled, self._fresh = (
            aiohttp.ClientSession(
                connector=connector,
                timeout=timeout,
                trace_configs=[reuse],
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
            # aiohttp's own limit starts only once the server has taken the whole body.
            async with asyncio.timeout(self._silence):
                response = await self._exchange(request)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _explained(error) from error
        given = {name: response.headers.get(name, "") for name in _READ_HEADERS}
        headers = {k: v for k, v in given.items() if v and v.isascii() and v.isprintable()}
        return httpx.Response(response.status, headers=headers, stream=_Body(response))

    async def _exchange(self, request: httpx.Request) -> aiohttp.ClientResponse:
        """llama-server, for one, closes a connection after a stream without saying so.

        A kept connection that fails at once was closed before the request, which is sent again.
        """
        kept_at: dict[str, float] = {}
        try:
            return await _send(self._pooled, request, kept_at)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            # A busy loop may be slow to notice, and our own servers take no harm from a repeat.
            soon = _AT_ONCE_SECONDS if self._silence else IDLE_SECONDS
            if time.monotonic() - kept_at.get("reused", -math.inf) > soon:
                raise
            return await _send(self._fresh, request, kept_at)

    async def finish(self, response: httpx.Response) -> None:
        """Wait a moment for the end of a reply that is whole, so that its connection is kept."""
        body = response.stream
        assert isinstance(body, _Body)
        if not body.ended:
            with contextlib.suppress(httpx.HTTPError, TimeoutError):
                async with asyncio.timeout(_END_SECONDS):
                    await body.read()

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


async def _note_reuse(session: object, context: Any, params: object) -> None:
    context.trace_request_ctx["reused"] = time.monotonic()


def _explained(error: Exception) -> httpx.TransportError:
    silent = isinstance(error, TimeoutError) and not isinstance(
        error, aiohttp.ConnectionTimeoutError
    )
    return httpx.TransportError(
        "Timeout: it was silent for `options.timeout`" if silent else type(error).__name__
    )


async def _send(
    session: aiohttp.ClientSession, request: httpx.Request, notes: dict[str, float]
) -> aiohttp.ClientResponse:
    return await session.request(
        request.method,
        str(request.url),
        headers=request.headers.multi_items(),
        # Not as bytes, which aiohttp warns of above a megabyte.
        data=io.BytesIO(request.content) if len(request.content) > 2**19 else request.content,
        allow_redirects=False,
        trace_request_ctx=notes,
    )


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    @property
    def ended(self) -> bool:
        return self._response.content.is_eof()

    async def read(self) -> bytes:
        content = self._response.content
        try:
            return await content.readany()
        except aiohttp.ClientError as error:
            # aiohttp reports a break before the bytes that came ahead of it.
            content.set_exception(None)  # type: ignore[arg-type]
            rest = content.read_nowait()
            content.set_exception(error)
            if rest:
                return rest
            raise _explained(error) from error

    async def aclose(self) -> None:
        # This closes a connection whose reply is unfinished, which tells the server to stop.
        self._response.release()
