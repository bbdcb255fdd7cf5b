"""Sockets that only our own user can reach. On Windows they are named pipes."""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from infermux.system.files import make_private

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Whether third-party servers can be expected to listen on a private socket.
UNIX_SOCKETS = sys.platform != "win32"

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connected = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

if sys.platform == "win32":

    def private_folder() -> Path:
        make_private(folder := Path(tempfile.mkdtemp(prefix="infermux-")))
        return folder

    def private_address(folder: Path) -> Path:
        """A random name, which no one can take first. Only a pipe's owner can write to it."""
        return Path(rf"\\.\pipe\infermux-{secrets.token_hex(16)}")

    async def listen(path: str, connected: Connected) -> None:
        loop: Any = asyncio.get_running_loop()
        await loop.start_serving_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), connected), path
        )

    async def connect_protocol(path: Path, protocol: asyncio.Protocol) -> Any:
        loop: Any = asyncio.get_running_loop()
        transport, _ = await loop.create_pipe_connection(lambda: protocol, str(path))
        return transport

else:
    # A socket's whole path must fit in 104 bytes.
    _MAX_TEMP_DIR_LENGTH = 60

    def private_folder() -> Path:
        """Create a private folder whose path is short enough to hold a socket."""
        parent = tempfile.gettempdir()
        short = parent if len(parent) <= _MAX_TEMP_DIR_LENGTH else "/tmp"
        return Path(tempfile.mkdtemp(prefix="infermux-", dir=short))

    def private_address(folder: Path) -> Path:
        return folder / "server.sock"

    async def listen(path: str, connected: Connected) -> None:
        await asyncio.start_unix_server(connected, path)

    async def connect_protocol(path: Path, protocol: asyncio.Protocol) -> Any:
        """Connect `protocol` to the socket at `path`, and return its transport."""
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_unix_connection(lambda: protocol, str(path))
        return transport


async def connect(path: Path) -> Streams:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport = await connect_protocol(path, protocol)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
