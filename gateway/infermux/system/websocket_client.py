"""Opening a WebSocket. `websockets.connect` cannot use a named pipe, and follows redirects."""

import asyncio
from pathlib import Path

from websockets.asyncio.client import ClientConnection
from websockets.client import ClientProtocol

from infermux.system.http_client import CONNECT_SECONDS
from infermux.system.sockets import connect_protocol


async def open_websocket(
    protocol: ClientProtocol, headers: list[tuple[str, str]], socket_path: Path | None = None
) -> ClientConnection:
    """Connect to the protocol's URI, or to a Unix socket or named pipe, and upgrade."""
    # With no queue, a slow reader makes the server wait, and its messages do not pile up here.
    server, uri = ClientConnection(protocol, ping_interval=None, max_queue=0), protocol.uri
    # websockets writes a header as Latin-1, so this sends the bytes of its UTF-8.
    headers = [(name, value.encode().decode("latin-1")) for name, value in headers]
    async with asyncio.timeout(CONNECT_SECONDS):
        if socket_path:
            await connect_protocol(socket_path, server)
        else:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: server, uri.host, uri.port, ssl=uri.secure or None)
    try:
        await server.handshake(headers, user_agent_header=None)
    except BaseException:
        server.transport.abort()
        raise
    return server
