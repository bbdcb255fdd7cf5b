"""The gateway's one async HTTP client: `httpx.AsyncClient`, with aiohttp as its transport.

Two parts of httpx are replaced, for their cost. Measured as this process's CPU time, with 32
streams at once from benchmarks/stub.py:

                                          Request    Chunk
    httpx as it comes                    2,890 µs    46 µs
    with `AiohttpTransport`                800 µs    25 µs
    with `HttpClient`'s two overrides      450 µs    24 µs

pyreqwest's transport is no alternative: it holds a reply back until it has 64 KiB, and cannot
cancel a request before the headers arrive.

aiohttp is slow to import, so import this module only when a request is about to be made.
"""

import asyncio
import io
import math
import socket
import ssl
import time
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any, Self

import aiohttp
import httpx
import yarl
from aiohttp.abc import AbstractResolver, ResolveResult

from infermux.system.sockets import UNIX_SOCKETS

CONNECT_SECONDS = 10
# Servers drop idle connections after as little as 5 s.
_KEEP_ALIVE_SECONDS = 4
_ROUND_TRIP_SECONDS = 0.25
# aiohttp warns of a `bytes` body above a megabyte, so a large one is sent as a file.
_LARGE_BODY_BYTES = 2**19
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class TlsError(httpx.ConnectError):
    """The TLS handshake failed."""

    # Why the server's certificate was refused, if that was the cause.
    certificate_fault: str | None = None


class HttpClient(httpx.AsyncClient):
    """An `AsyncClient` with no base URL, default headers, cookies, redirects or proxies."""

    def __init__(self, transport: "AiohttpTransport", *, timeout: httpx.Timeout) -> None:
        super().__init__(transport=transport, timeout=timeout, trust_env=False)
        self._aiohttp = transport

    def build_request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Request:
        """Build a request from only what is given here, and the client's timeout."""
        timeout = options.pop("timeout", httpx.USE_CLIENT_DEFAULT)
        limits = self.timeout if timeout is httpx.USE_CLIENT_DEFAULT else httpx.Timeout(timeout)
        options["extensions"] = {"timeout": limits.as_dict(), **(options.get("extensions") or {})}
        if isinstance(options.get("content"), bytes):
            # Given a stream, httpx leaves `host` and `content-length` for aiohttp to add.
            options["stream"] = httpx.ByteStream(options.pop("content"))
        return httpx.Request(method, url, **options)

    async def send(
        self, request: httpx.Request, *, stream: bool = False, **_: Any
    ) -> httpx.Response:
        """Hand the request straight to the transport.

        httpx's own `send` also fails on a malformed `location`, even when it follows no redirect.
        """
        response = await self._aiohttp.handle_async_request(request)
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Sends httpx's requests with aiohttp. A body must be in memory. No error holds the URL.

    It connects to the Unix socket or named pipe at `socket_path`, or else to one of `addresses`,
    or else to the URL's host. TLS is always verified against the URL's host. With `decompress`,
    `aiter_raw` gives decompressed bytes: aiohttp inflates in bounded pieces, and httpx does not.
    As with httpx's own transport, the `target` extension sends a path and query as written.
    """

    def __init__(
        self,
        *,
        socket_path: Path | None = None,
        addresses: Sequence[IPv4Address | IPv6Address] | None = None,
        tls: ssl.SSLContext | None = None,
        keep_alive: bool = False,
        decompress: bool = False,
    ) -> None:
        def connector(**options: Any) -> aiohttp.BaseConnector:
            if socket_path:
                kind = aiohttp.UnixConnector if UNIX_SOCKETS else aiohttp.NamedPipeConnector
                return kind(str(socket_path), limit=0, **options)
            if addresses is not None:
                options |= {"resolver": _PinnedResolver(addresses), "use_dns_cache": False}
            return aiohttp.TCPConnector(ssl=tls or True, limit=0, **options)

        def session(**options: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=connector(**options),
                trace_configs=[tracing],
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
                auto_decompress=decompress,
                trust_env=False,
            )

        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._decompress = decompress
        self._fresh = session(force_close=True)
        self._pooled = session(keepalive_timeout=_KEEP_ALIVE_SECONDS) if keep_alive else self._fresh

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        seconds = request.extensions["timeout"]
        limits = aiohttp.ClientTimeout(connect=seconds["connect"], sock_read=seconds["read"])
        try:
            # aiohttp's read timeout starts only once the server has taken the whole body.
            async with asyncio.timeout(limits.sock_read):
                reply = await self._send_with_retry(request, limits)
        except _FAILURES as error:
            raise _as_httpx_error(error) from error
        response = httpx.Response(
            reply.status, headers=reply.raw_headers, stream=_Body(reply), request=request
        )
        # Says whether the whole body has arrived, so that reading the rest cannot wait.
        response.extensions["has_arrived"] = reply.content.is_eof
        if self._decompress and "content-encoding" in reply.headers:
            del response.headers["content-encoding"]
        return response

    async def _send_with_retry(
        self, request: httpx.Request, limits: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        """Send a request, and again on a new connection if a reused one fails at once.

        Such a connection was closed before the request. llama-server, for one, closes a connection
        after a stream without saying so.
        """
        trace = {"reused_at": -math.inf}
        options: dict[str, Any] = {"timeout": limits, "trace_request_ctx": trace}
        try:
            return await _send(self._pooled, request, options)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            # A busy event loop may be slow to notice. The servers that the gateway starts have no
            # read timeout, and a repeated request does those no harm.
            window = _ROUND_TRIP_SECONDS if limits.sock_read else _KEEP_ALIVE_SECONDS
            if time.monotonic() - trace["reused_at"] > window:
                raise
            return await _send(self._fresh, request, options)

    async def aclose(self) -> None:
        # Closing the pool waits for its connections, and a shutdown may cancel that wait.
        try:
            await self._pooled.close()
        finally:
            await self._fresh.close()


async def _note_reuse(session: object, context: Any, params: object) -> None:
    context.trace_request_ctx["reused_at"] = time.monotonic()


async def _send(
    session: aiohttp.ClientSession, request: httpx.Request, options: dict[str, Any]
) -> aiohttp.ClientResponse:
    body = request.content
    return await session.request(
        request.method,
        _url_of(request),
        headers=[(n.decode("latin-1"), v.decode(errors="replace")) for n, v in request.headers.raw],
        data=io.BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body or None,
        allow_redirects=False,
        **options,
    )


def _url_of(request: httpx.Request) -> yarl.URL | str:
    if "target" not in request.extensions:
        return str(request.url)
    path, _, query = request.extensions["target"].decode("latin-1").partition("?")
    # Built from parts, so that no path can name another host.
    return yarl.URL.build(
        scheme=request.url.scheme,
        authority=request.url.netloc.decode(),
        path=path,
        query_string=query,
        encoded=True,
    )


def _as_httpx_error(error: Exception) -> httpx.TransportError:
    """The message is only the name of aiohttp's error, since its text holds the whole URL."""
    name = type(error).__name__
    match error:
        case aiohttp.ClientConnectorCertificateError(certificate_error=cause):
            refusal = TlsError(name)
            refusal.certificate_fault = getattr(cause, "verify_message", "unknown reason")
            return refusal
        case aiohttp.ClientSSLError():
            return TlsError(name)
        case aiohttp.ClientConnectorError():
            return httpx.ConnectError(name)
        case aiohttp.ConnectionTimeoutError():
            return httpx.ConnectTimeout(name)
        case TimeoutError():
            return httpx.ReadTimeout(name)
        case _:
            return httpx.TransportError(name)


class _Body(httpx.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        content = self._reply.content
        try:
            chunk = await content.readany()
        except _FAILURES as error:
            # aiohttp reports a broken connection ahead of the bytes that arrived before the break.
            content.set_exception(None)  # type: ignore[arg-type]
            chunk = content.read_nowait()
            content.set_exception(error)
            if not chunk:
                raise _as_httpx_error(error) from error
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        # If the reply is unfinished, this closes the connection, which tells the server to stop.
        self._reply.release()


class _PinnedResolver(AbstractResolver):
    """Resolves any name to the given addresses."""

    def __init__(self, addresses: Sequence[IPv4Address | IPv6Address]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass
