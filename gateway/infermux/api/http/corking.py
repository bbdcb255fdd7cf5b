"""Joining the writes of one event loop iteration, since a system call costs more than a chunk."""

import asyncio
from typing import Any

_MAX_BUFFERED_BYTES = 32 * 1024


class CorkedTransport:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._pieces: list[bytes] = []
        self._size = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._call_soon(self._flush)
        self._pieces.append(data)
        self._size += len(data)
        # Only the real transport can tell a writer to pause.
        if self._size > _MAX_BUFFERED_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pieces, self._pieces, self._size = self._pieces, [], 0
        if pieces and not self._transport.is_closing():
            self._transport.write(b"".join(pieces))
