"""Sockets that only our own user can reach. On Windows they are named pipes."""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infermux.system.files import make_private

if TYPE_CHECKING:
    import aiohttp

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Whether other people's servers can be expected to listen on one.
UNIX_SOCKETS = sys.platform != "win32"

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connected = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

if sys.platform == "win32":
    _CONNECTOR = "NamedPipeConnector"

    def private_folder() -> Path:
        make_private(folder := Path(tempfile.mkdtemp(prefix="infermux-")))
        return folder

    def private_address(folder: Path) -> Path:
        """No one can take the name first, and by default only its user can write to a pipe."""
        return Path(rf"\\.\pipe\infermux-{secrets.token_hex(16)}")

    async def listen(path: str, connected: Connected) -> None:
        loop: Any = asyncio.get_running_loop()
        await loop.start_serving_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), connected), path
        )

    async def connect(path: Path) -> Streams:
        loop: Any = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader())
        transport, _ = await loop.create_pipe_connection(lambda: protocol, str(path))
        return reader, asyncio.StreamWriter(transport, protocol, reader, loop)

else:
    _CONNECTOR = "UnixConnector"
    # A socket's whole path must fit in 104 bytes.
    _LONGEST_TEMP_DIR = 60

    def private_folder() -> Path:
        """A new one, whose path is short enough to hold a socket."""
        parent = tempfile.gettempdir()
        short = parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp"
        return Path(tempfile.mkdtemp(prefix="infermux-", dir=short))

    def private_address(folder: Path) -> Path:
        return folder / "server.sock"

    async def listen(path: str, connected: Connected) -> None:
        await asyncio.start_unix_server(connected, path)

    async def connect(path: Path) -> Streams:
        return await asyncio.open_unix_connection(path)


def http_connector(path: Path | None, **options: Any) -> "aiohttp.BaseConnector":
    """To the socket at `path`, or else over TCP."""
    import aiohttp

    kind: Callable[..., aiohttp.BaseConnector] = getattr(aiohttp, _CONNECTOR)
    return kind(str(path), **options) if path else aiohttp.TCPConnector(**options)
