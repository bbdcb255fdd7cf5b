"""Sockets that only our own user can reach."""

import asyncio
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import aiohttp

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# A socket's whole path must fit in 104 bytes.
_LONGEST_TEMP_DIR = 60

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def private_folder() -> Path:
    """A new one, whose path is short enough to hold a socket."""
    parent = tempfile.gettempdir()
    short = parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp"
    return Path(tempfile.mkdtemp(prefix="infermux-", dir=short))


async def listen(
    path: str, connected: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
) -> None:
    await asyncio.start_unix_server(connected, path)


async def connect(path: Path) -> Streams:
    return await asyncio.open_unix_connection(path)


def http_connector(path: Path | None, **options: Any) -> "aiohttp.BaseConnector":
    """To the socket at `path`, or else over TCP."""
    import aiohttp

    return aiohttp.UnixConnector(str(path), **options) if path else aiohttp.TCPConnector(**options)
