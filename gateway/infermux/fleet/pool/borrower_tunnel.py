"""The borrower's end of a loan: a port on this machine that leads to the lender's device server."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from typing import NoReturn

import psutil

from infermux.core.device_sharing import DeviceSharing
from infermux.fleet.pool import protocol
from infermux.fleet.pool.protocol import Link, LinkLost

# The start of a request's body holds addresses, which differ with each load, so it is not cached.
_UNCACHED_START_BYTES = 1024
# A smaller block is not worth a round trip and a file.
_MIN_BLOCK_BYTES = 2**15


class LoanEnded(Exception):
    """The lender has ended the loan, and is itself still running."""


class BorrowerTunnel:
    def __init__(
        self, link: Link, sharing: DeviceSharing, count: Callable[[str, int], None]
    ) -> None:
        """`count` is told of the bytes that are "sent", "received", or found "cached"."""
        self._link, self._sharing, self._count = link, sharing, count
        # Only a load's requests are cached, so nothing of a prompt reaches the lender's disk.
        self.is_loading = True
        self.recalled = asyncio.Event()
        self._one_connection = asyncio.Lock()
        self._connections: set[asyncio.Task[None]] = set()
        self._engine: asyncio.StreamWriter | None = None
        self._server_closed = asyncio.Event()
        self._block_answers = asyncio.Queue[bool]()

    async def receive(self) -> NoReturn:
        """Handle the lender's messages, until the loan ends with `LinkLost` or `LoanEnded`."""
        while True:
            match await self._link.receive():
                case bytes(data) if self._engine:
                    self._count("received", len(data))
                    await self._to_engine(self._engine, data)
                case protocol.BlockAnswer(is_cached):
                    self._block_answers.put_nowait(is_cached)
                case protocol.Closed() if self._engine:
                    self._engine.close()
                    self._server_closed.set()
                case protocol.Recall():
                    self.recalled.set()
                case protocol.Ended(reason):
                    raise LoanEnded(reason)
                case message:
                    raise protocol.out_of_turn(message)

    async def _to_engine(self, engine: asyncio.StreamWriter, data: bytes) -> None:
        if not engine.is_closing():
            engine.write(data)
            with contextlib.suppress(OSError):
                await engine.drain()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    def disconnect(self) -> None:
        """Cut the engine's connections. An engine that is waiting for the lender then aborts."""
        for task in self._connections:
            task.cancel()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The port leads to the lender with our key, so no other program on this machine may use it.
        if not await asyncio.to_thread(_is_from_our_processes, writer.get_extra_info("peername")):
            return
        # `receive` meets the loss of the link too, and reports it.
        with contextlib.suppress(LinkLost):
            async with self._one_connection:
                self._engine = writer
                self._server_closed.clear()
                await self._link.send(protocol.Open())
                with contextlib.suppress(OSError, EOFError):
                    while self.is_loading:
                        await self._send_request(reader)
                    while data := await reader.read(protocol.MAX_MESSAGE_BYTES):
                        await self._send(data)
                await self._link.send(protocol.Close())
                await self._server_closed.wait()

    async def _send_request(self, reader: asyncio.StreamReader) -> None:
        header = await reader.readexactly(self._sharing.request_header_bytes)
        left = self._sharing.request_body_bytes(header)
        start = await reader.readexactly(min(left, _UNCACHED_START_BYTES))
        await self._send(header + start)
        left -= len(start)
        while left:
            block = await reader.readexactly(min(left, protocol.MAX_BLOCK_BYTES))
            left -= len(block)
            if self.is_loading and len(block) >= _MIN_BLOCK_BYTES and await self._is_cached(block):
                self._count("cached", len(block))
            else:
                await self._send(block)

    async def _is_cached(self, block: bytes) -> bool:
        digest = await asyncio.to_thread(hashlib.sha256, block)
        await self._link.send(protocol.Block(digest.hexdigest(), len(block)))
        return await self._block_answers.get()

    async def _send(self, data: bytes) -> None:
        self._count("sent", len(data))
        await self._link.send(data)


def _is_from_our_processes(address: tuple[str, int] | None) -> bool:
    """Whether a loopback connection comes from the gateway or one of its descendants. Blocks."""
    gateway = psutil.Process()
    for process in (*reversed(gateway.children(recursive=True)), gateway):
        with contextlib.suppress(psutil.Error):
            if any(one.laddr == address for one in process.net_connections("tcp4")):
                return True
    return False
