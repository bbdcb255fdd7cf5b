"""Passing one request, or one WebSocket, to a server and back."""

import asyncio
from typing import Any

import httpx
from litestar.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.uri import WebSocketURI
from yarl import URL

from infermux.core.errors import EngineFailed
from infermux.core.model import ServerAddress
from infermux.core.record import Record
from infermux.system.http_client import CONNECT_SECONDS, AiohttpTransport, HttpClient
from infermux.system.websocket_client import open_websocket

# In these lists, a name that ends in a dash stands for every header that begins with it.
_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-", "te", "trailer", "transfer-encoding", "upgrade"),
    "sec-websocket-",
)
# The gateway's key, and headers that it has already acted on. A server would refuse our `origin`.
_NOT_SENT = (
    *_HOP_BY_HOP,
    *("host", "content-length", "expect", "authorization", "x-api-key"),
    *("origin", "referer", "sec-fetch-", "via", "traceparent", "tracestate", "x-infermux-"),
)
# A browser would apply most of these to the gateway's whole origin.
_NOT_RETURNED = (
    *_HOP_BY_HOP,
    *("date", "x-request-id", "access-control-", "service-worker-allowed", "clear-site-data"),
    *("strict-transport-security", "alt-svc"),
)
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10


def _is_listed(header: bytes, listed: tuple[str, ...]) -> bool:
    name = header.decode("latin-1")
    return any(name.startswith(one) if one.endswith("-") else name == one for one in listed)


class Relay:
    """`root` is the server's path on the gateway. `added` are extra headers for its reply."""

    def __init__(
        self, scope: Scope, root: str, path: str, added: list[tuple[bytes, bytes]]
    ) -> None:
        self._scope: Any = scope
        self._root, self._path, self._added = root, path, added

    async def http(self, address: ServerAddress, record: Record, body: bytes, send: Send) -> None:
        transport = AiohttpTransport(socket_path=address.socket)
        target = self._path.encode("latin-1") + b"?" + self._scope["query_string"]
        headers = self._request_headers(address, record)
        try:
            async with (
                HttpClient(transport, timeout=httpx.Timeout(None, connect=CONNECT_SECONDS)) as http,
                http.stream(
                    self._scope["method"],
                    address.origin,
                    headers=httpx.Headers(headers, encoding="utf-8"),
                    content=body,
                    extensions={"target": target},
                ) as response,
            ):
                status, returned = response.status_code, self._reply_headers(response, address)
                await send({"type": "http.response.start", "status": status, "headers": returned})
                async for chunk in response.aiter_raw():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.HTTPError as error:
            raise _failed(str(error)) from None
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def websocket(
        self, address: ServerAddress, record: Record, receive: Receive, send: Send, max_bytes: int
    ) -> None:
        async with await self._open_websocket(address, record, max_bytes) as server:
            subprotocol = server.subprotocol
            await send({"type": "websocket.accept", "subprotocol": subprotocol, "headers": []})
            directions = _to_server(receive, server), _to_client(server, send)
            pumps = [asyncio.create_task(direction) for direction in directions]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    async def _open_websocket(
        self, address: ServerAddress, record: Record, max_bytes: int
    ) -> ClientConnection:
        """Open a WebSocket to the server, following redirects only within that server."""
        origin, query = URL(address.origin), self._scope["query_string"].decode("latin-1")
        url = URL.build(
            scheme=origin.scheme,
            authority=origin.raw_authority,
            path=self._path,
            query_string=query,
            encoded=True,
        )
        headers, offered = self._request_headers(address, record), self._scope["subprotocols"]
        for _ in range(_MAX_REDIRECTS):
            if (url.host, url.port) != (origin.host, origin.port):
                cause = "The model's server redirects to another."
                raise EngineFailed(cause, "Call that one itself.")
            uri = WebSocketURI(
                secure=origin.scheme == "https",
                host=origin.raw_host or "",
                port=origin.port or 0,
                path=url.raw_path,
                query=url.raw_query_string,
            )
            protocol = ClientProtocol(uri, subprotocols=offered or None, max_size=max_bytes)
            try:
                return await open_websocket(protocol, headers, address.socket)
            except InvalidStatus as error:
                status = error.response.status_code
                locations = error.response.headers.get_all("location")
                if status not in _REDIRECTS or not locations:
                    raise _failed(f"it answered HTTP {status}") from None
            except (WebSocketException, OSError, ValueError) as error:
                raise _failed(type(error).__name__) from None
            try:
                url = url.join(URL(locations[0]))
            except ValueError:
                raise _failed("its redirect is malformed") from None
        raise _failed("TooManyRedirects")

    def _request_headers(self, address: ServerAddress, record: Record) -> list[tuple[str, str]]:
        kept = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in self._scope["headers"]
            if not _is_listed(name, _NOT_SENT)
        ]
        return [*kept, *record.relay.items(), *address.headers.items()]

    def _reply_headers(
        self, response: httpx.Response, address: ServerAddress
    ) -> list[tuple[bytes, bytes]]:
        headers = [
            (name, self._rebase(value, address) if name == b"location" else value)
            for name, value in ((n.lower(), v) for n, v in response.headers.raw)
            if not _is_listed(name, _NOT_RETURNED)
        ]
        return headers + self._added

    def _rebase(self, location: bytes, address: ServerAddress) -> bytes:
        """Rewrite a redirect within the server, so that it goes through the gateway too."""
        path = location.removeprefix(address.origin.encode())
        is_own = path.startswith(b"/") and not path.startswith(b"//")
        return self._root.encode("latin-1") + path if is_own else location


def _failed(reason: str) -> EngineFailed:
    cause = f"The request to the model's server failed ({reason})."
    return EngineFailed(cause, "Check the path, and see `infermux logs`.")


async def _to_server(receive: Receive, server: ClientConnection) -> None:
    while True:
        message: Any = await receive()
        if message["type"] == "websocket.disconnect":
            await server.close(_sendable_code(message.get("code")))
            return
        if message.get("text") is not None:
            await server.send(message["text"])
        elif message.get("bytes") is not None:
            await server.send(message["bytes"])


async def _to_client(server: ClientConnection, send: Send) -> None:
    try:
        while True:
            data = await server.recv()
            if isinstance(data, str):
                await send({"type": "websocket.send", "text": data, "bytes": None})
            else:
                await send({"type": "websocket.send", "bytes": data, "text": None})
    except ConnectionClosed as closed:
        frame = closed.rcvd or closed.sent
        code = _sendable_code(frame.code if frame else server.close_code)
        await send({"type": "websocket.close", "code": code, "reason": ""})


def _sendable_code(code: int | None) -> int:
    """Replace the close codes that may not be sent: 1005 (no code) and 1006 (connection lost)."""
    return {1005: 1000, 1006: 1011}.get(code or 1005, code or 1000)
