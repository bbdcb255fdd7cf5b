"""Passing one request, or one WebSocket, to a server and back."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from litestar.types import Receive, Scope, Send
from yarl import URL

from infermux.core.engine import ServerAddress
from infermux.core.errors import EngineFailed
from infermux.core.record import Record
from infermux.system.sockets import http_connector

_HOP = (
    *("connection", "keep-alive", "proxy-", "te", "trailer", "transfer-encoding", "upgrade"),
    "sec-websocket-",
)
# The gateway's key, and what it has already judged. A server would refuse an origin not its own.
_NOT_SENT = (
    *_HOP,
    *("host", "content-length", "expect", "authorization", "x-api-key"),
    *("origin", "referer", "sec-fetch-", "via", "traceparent", "tracestate", "x-infermux-"),
)
# These would speak for the gateway's whole origin.
_NOT_RETURNED = (
    *_HOP,
    *("date", "x-request-id", "access-control-", "service-worker-allowed", "clear-site-data"),
    *("strict-transport-security", "alt-svc"),
)
_CONNECT_SECONDS = 10


def _among(name: str, listed: tuple[str, ...]) -> bool:
    """A name that ends in a dash stands for all that begin with it."""
    return any(name.startswith(one) if one.endswith("-") else name == one for one in listed)


class Relay:
    """`root` is where the server appears on the gateway. `added` go with its reply's headers."""

    def __init__(
        self, scope: Scope, root: str, path: str, added: list[tuple[bytes, bytes]]
    ) -> None:
        self._scope: Any = scope
        self._root, self._path, self._added = root, path, added

    async def http(self, address: ServerAddress, record: Record, body: bytes, send: Send) -> None:
        async with (
            self._session(address, record) as session,
            session.request(
                self._scope["method"],
                self._url(address),
                data=io.BytesIO(body) if body else None,
                allow_redirects=False,
            ) as response,
        ):
            headers = [
                (name, self._moved(value, address) if name == b"location" else value)
                for name, value in ((n.lower(), v) for n, v in response.raw_headers)
                if not _among(name.decode("latin-1"), _NOT_RETURNED)
            ]
            headers += self._added
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            async for chunk in response.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def websocket(
        self, address: ServerAddress, record: Record, receive: Receive, send: Send, largest: int
    ) -> None:
        options = {"protocols": self._scope["subprotocols"], "max_msg_size": largest}
        async with (
            self._session(address, record) as session,
            session.ws_connect(self._url(address), **options) as server,
        ):
            await send({"type": "websocket.accept", "subprotocol": server.protocol, "headers": []})
            ways = _to_server(receive, server), _to_client(server, send)
            pumps = [asyncio.create_task(way) for way in ways]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def _session(
        self, address: ServerAddress, record: Record
    ) -> AsyncIterator[aiohttp.ClientSession]:
        given = (
            (n.decode("latin-1"), v.decode(errors="replace")) for n, v in self._scope["headers"]
        )
        kept = [(name, value) for name, value in given if not _among(name, _NOT_SENT)]
        try:
            async with aiohttp.ClientSession(
                connector=http_connector(address.socket, force_close=True),
                headers=[*kept, *record.relay.items(), *address.headers.items()],
                skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
                timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                middlewares=(_within(URL(address.origin)),),
            ) as session:
                yield session
        except aiohttp.ClientError as error:
            status = getattr(error, "status", 0)
            what = f"it answered HTTP {status}" if status else type(error).__name__
            cause = f"The request to the model's server failed ({what})."
            raise EngineFailed(cause, "Check the path, and see `infermux logs`.") from None

    def _url(self, address: ServerAddress) -> URL:
        """Built from parts, so that no path can name another host."""
        origin, query = URL(address.origin), self._scope["query_string"].decode("latin-1")
        return URL.build(
            scheme=origin.scheme,
            authority=origin.raw_authority,
            path=self._path,
            query_string=query,
            encoded=True,
        )

    def _moved(self, location: bytes, address: ServerAddress) -> bytes:
        """A redirect within the server stays within it."""
        path = location.removeprefix(address.origin.encode())
        is_own = path.startswith(b"/") and not path.startswith(b"//")
        return self._root.encode("latin-1") + path if is_own else location


def _within(origin: URL) -> aiohttp.ClientMiddlewareType:
    """aiohttp follows a WebSocket's redirects, and cannot be told not to."""

    async def check(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if (request.url.host, request.url.port) != (origin.host, origin.port):
            raise EngineFailed("The model's server redirects to another.", "Call that one itself.")
        return await handler(request)

    return check


async def _to_server(receive: Receive, server: aiohttp.ClientWebSocketResponse) -> None:
    while True:
        message: Any = await receive()
        if message["type"] == "websocket.disconnect":
            await server.close(code=_sendable(message.get("code")))
            return
        if message.get("text") is not None:
            await server.send_str(message["text"])
        elif message.get("bytes") is not None:
            await server.send_bytes(message["bytes"])


async def _to_client(server: aiohttp.ClientWebSocketResponse, send: Send) -> None:
    async for message in server:
        if message.type is aiohttp.WSMsgType.TEXT:
            await send({"type": "websocket.send", "text": message.data, "bytes": None})
        elif message.type is aiohttp.WSMsgType.BINARY:
            await send({"type": "websocket.send", "bytes": message.data, "text": None})
    await send({"type": "websocket.close", "code": _sendable(server.close_code), "reason": ""})


def _sendable(code: int | None) -> int:
    """Two codes only describe a close that had none: an orderly one, and a lost connection."""
    return {1005: 1000, 1006: 1011}.get(code or 1005, code or 1000)
