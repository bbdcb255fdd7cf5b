"""Opening a loan's WebSocket. Its libraries are slow to import, so import this only for a loan."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.uri import parse_uri

from infermux.fleet.pool import protocol
from infermux.fleet.pool.peers import Peer
from infermux.fleet.pool.protocol import Link, LinkLost
from infermux.system.websocket_client import open_websocket

_CLOSE_SECONDS = 1


@contextlib.asynccontextmanager
async def linked(peer: Peer, patience_seconds: float) -> AsyncIterator[Link]:
    try:
        uri = parse_uri(f"ws{peer.url[len('http') :]}{protocol.LOAN_PATH}")
        client = ClientProtocol(uri, max_size=protocol.MAX_MESSAGE_BYTES)
        async with asyncio.timeout(min(patience_seconds, 2**31)):
            socket = await open_websocket(client, list(peer.headers.items()))
    except InvalidStatus as error:
        raise LinkLost(f"it answered HTTP {error.response.status_code}") from None
    except (WebSocketException, OSError, ValueError):
        raise LinkLost("it took no connection") from None

    async def send(data: str | bytes) -> None:
        try:
            await socket.send(data)
        except ConnectionClosed:
            raise LinkLost("its connection closed") from None

    async def receive() -> str | bytes:
        try:
            return await socket.recv()
        except ConnectionClosed:
            raise LinkLost("its connection closed") from None

    try:
        yield Link(send, receive, patience_seconds)
    finally:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await socket.close()
        finally:
            socket.transport.abort()
