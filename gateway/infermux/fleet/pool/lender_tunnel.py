"""The lender's end of a loan: passing the borrower's bytes to the device server, and back."""

import asyncio
import contextlib
from typing import NoReturn

from infermux.fleet.pool import protocol
from infermux.fleet.pool.protocol import Link, LinkLost
from infermux.fleet.pool.weight_cache import WeightCache

_DEATH_NOTICE_SECONDS = 3


class LenderTunnel:
    def __init__(self, link: Link, cache: WeightCache) -> None:
        self._link, self._cache = link, cache
        # The server's port, once the loan has been granted.
        self.port: int | None = None
        # True once the borrower's engine has connected, which it does when it has all its loans.
        self.has_opened = False
        self._is_closing_as_asked = False
        self._server: asyncio.StreamWriter | None = None
        self._returning: asyncio.Task[None] | None = None
        self._storing: asyncio.Task[None] | None = None
        self._blocks_in_use: set[str] = set()

    async def run(self) -> NoReturn:
        try:
            while True:
                message = await self._link.receive()
                if isinstance(message, protocol.Open) and self.port:
                    await self._open(self.port)
                elif isinstance(message, bytes) and self._server:
                    await self._to_server(message)
                elif isinstance(message, protocol.Block) and self._server:
                    await self._pass_block(message)
                elif isinstance(message, protocol.Close) and self._server:
                    self._is_closing_as_asked = True
                    self._server.close()
                else:
                    raise protocol.out_of_turn(message)
        finally:
            self._disconnect()

    async def _open(self, port: int) -> None:
        self._disconnect()
        self.has_opened, self._is_closing_as_asked = True, False
        try:
            limit = protocol.MAX_MESSAGE_BYTES
            reader, self._server = await asyncio.open_connection("127.0.0.1", port, limit=limit)
        except OSError:
            raise LinkLost("the device server took no connection") from None
        self._returning = asyncio.create_task(self._to_borrower(reader))

    def _disconnect(self) -> None:
        if self._server and self._returning:
            self._returning.cancel()
            self._server.transport.abort()

    async def _to_server(self, data: bytes) -> None:
        assert self._server
        # If the server has closed the connection, `_to_borrower` says so.
        if not self._server.is_closing():
            self._server.write(data)
            with contextlib.suppress(OSError):
                await self._server.drain()

    async def _to_borrower(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(LinkLost):
            with contextlib.suppress(OSError):
                while data := await reader.read(protocol.MAX_MESSAGE_BYTES):
                    await self._link.send(data)
            if not self._is_closing_as_asked:
                # If the server has died, the borrower must hear that before its engine aborts.
                await asyncio.sleep(_DEATH_NOTICE_SECONDS)
            await self._link.send(protocol.Closed())

    async def _pass_block(self, block: protocol.Block) -> None:
        self._blocks_in_use.add(block.sha256)
        cached = await asyncio.to_thread(self._cache.read, block.sha256)
        await self._link.send(protocol.BlockAnswer(cached is not None))
        if cached is not None:
            await self._to_server(cached)
            return
        received = bytearray()
        while len(received) < block.size:
            if not isinstance(message := await self._link.receive(), bytes):
                raise protocol.out_of_turn(message)
            received += message
            await self._to_server(message)
        # One block is written to disk while the next arrives.
        if self._storing:
            await self._storing
        storing = asyncio.to_thread(self._cache.store, bytes(received), self._blocks_in_use)
        self._storing = asyncio.create_task(storing)
