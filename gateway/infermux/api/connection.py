"""Limits on a connection, which uvicorn leaves to a proxy: no client can hold one for ever."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from infermux.api.errors import error_reply
from infermux.config.schema import Limits
from infermux.core.errors import InfermuxError, QueueFull, RequestTimeout, RequestTooLarge

_HEAD_BYTES = 64 * 1024
# A request earns another second for each so many bytes.
_SLOWEST_RATE = 16 * 1024


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Callable[[], Limits], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._limits = limits()
        self._reading: asyncio.TimerHandle | None = None
        self._writing: asyncio.TimerHandle | None = None
        self._in_head = True
        self._received = self._credited = 0
        # How much longer this reply may wait for the client to read, in all.
        self._patience = self._timeout = min(self._limits.client_timeout, 2**31)
        self._paused_at = 0.0
        self._unanswered: list[Any] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        if len(self.connections) > self._limits.connections:
            cause = f"The gateway already has {self._limits.connections} connections."
            self._refuse(QueueFull(cause, "Retry, or raise `limits.connections`."))

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._reading, self._writing):
            if timer:
                timer.cancel()
        # uvicorn tells only the last of several requests that were sent together.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._expect_request()
        self._received += len(data)
        super().data_received(data)
        if self._in_head and self._received > _HEAD_BYTES:
            self._refuse(RequestTooLarge("The request's headers are over 64 KiB.", "Send fewer."))

    def on_message_begin(self) -> None:
        self._expect_request()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_head, self._patience = False, self._timeout
        self._unanswered = [c for c in (*self._unanswered, self.cycle) if not c.response_complete]

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._reading:
            self._reading.cancel()
        self._reading, self._in_head, self._received, self._credited = None, True, 0, 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self._patience, self.transport.abort)
        self._paused_at = self.loop.time()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()
            self._patience -= self.loop.time() - self._paused_at

    def _expect_request(self) -> None:
        self._reading = self._reading or self.loop.call_later(self._timeout, self._overdue)

    def _overdue(self) -> None:
        earned = (self._received - self._credited) / _SLOWEST_RATE
        self._credited = self._received
        if earned >= 1 or self.flow.read_paused or (self._in_head and self._is_answering()):
            wait = min(earned, self._timeout) if earned >= 1 else self._timeout
            self._reading = self.loop.call_later(wait, self._overdue)
        else:
            cause = "The request arrived too slowly."
            self._refuse(RequestTimeout(cause, "Retry, or raise `limits.client_timeout`."))

    def _is_answering(self) -> bool:
        return any(not cycle.response_complete for cycle in self._unanswered)

    def _refuse(self, error: InfermuxError) -> None:
        if self.transport.is_closing():
            return
        answered = not self._in_head and self.cycle.response_started
        if answered or any(
            c.response_started and not c.response_complete for c in self._unanswered
        ):
            self.transport.abort()
            return
        headers, body = error_reply("", error)
        headers |= {"content-length": str(len(body)), "connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.transport.write(STATUS_LINE[error.status] + lines.encode() + b"\r\n" + body)
        self.transport.close()
