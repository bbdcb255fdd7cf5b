"""Limits on a connection, which uvicorn leaves to a proxy: no client can hold one for ever."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from infermux.api.http.errors import error_reply
from infermux.core.errors import (
    InfermuxError,
    InvalidRequest,
    MethodNotAllowed,
    QueueFull,
    RequestTimeout,
    RequestTooLarge,
)
from infermux.core.limits import Limits
from infermux.system.descriptors import most_connections

_WEBSOCKETS = (b"/upstream/", b"/v1/responses")
_HEAD_BYTES = 64 * 1024
# uvicorn queues requests that are sent ahead of their turn, and would take any number.
_MOST_UNANSWERED = 64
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
        # The bytes of the head so far or, in a body, those since its last piece: its trailers.
        self._framing = 0
        # How much longer this reply may wait for the client to read, in all.
        self._patience = self._timeout = min(self._limits.client_timeout, 2**31)
        self._paused_at = 0.0
        self._unanswered: list[Any] = []
        self._last_request_at = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        if len(self.connections) > self._limits.connections:
            cause = f"The gateway already has {self._limits.connections} connections."
            error = QueueFull(cause, "Retry, or raise `limits.connections`.")
        elif len(self.connections) > (most := most_connections()):
            cause = f"The gateway has file descriptors for only {most} connections."
            error = QueueFull(cause, "Retry, or raise its hard limit (`ulimit -Hn`).")
        else:
            return
        if not self._close_idlest(error):
            self._refuse(error)

    def _close_idlest(self, error: QueueFull) -> bool:
        """Make room by closing an idle connection, if there is one. Returns whether there was.

        Otherwise one client could lock out all others, by connecting and waiting. The connection
        is the oldest of the key that has most. Those that have shown no key count as one key's.
        """
        idle = defaultdict[bytes, list[Connection]](list)
        for other in self.connections:
            if isinstance(other, Connection) and other is not self and other._is_idle():
                idle[other._last_key()].append(other)
        if idle:
            most = max(idle.values(), key=len)
            idlest = min(most, key=lambda other: other._last_request_at)
            idlest._refuse(error)
        return bool(idle)

    def _is_idle(self) -> bool:
        return not (self._is_answering() or self.transport.is_closing())

    def _last_key(self) -> bytes:
        caller = self.scope and self.scope["state"].get("caller")
        return caller.identity if caller else b""

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._reading, self._writing):
            if timer:
                timer.cancel()
        self._abandon()
        super().connection_lost(exc)

    def _abandon(self) -> None:
        """uvicorn tells only the last of several requests that were sent together."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._expect_request()
        self._received += len(data)
        while data and not self.transport.is_closing():
            # The parser gets no more than a head may have, however much arrived at once.
            room = _HEAD_BYTES - self._framing if self._in_head else len(data)
            data = self._parse(data[:room]) + data[room:]
            if self._framing >= _HEAD_BYTES:
                cause = "The request's headers are over 64 KiB."
                self._refuse(RequestTooLarge(cause, "Send fewer."))

    def _parse(self, data: bytes) -> bytes:
        """Gives what has yet to be parsed."""
        self._framing += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(InvalidRequest("The request is not valid HTTP/1.1.", "Check the URL."))
        except httptools.HttpParserUpgrade as upgrade:
            if self._hand_over_websocket():
                return b""
            # Java's client offers HTTP/2 with every request, and the parser then skips the body.
            # So the request is read again without the offer.
            method = self.parser.get_method()
            if method == b"CONNECT":
                self._refuse(MethodNotAllowed("The gateway is not a proxy.", "See /schema."))
            version = self.parser.get_http_version().encode()
            lines = (b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
            head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))
            self.parser = httptools.HttpRequestParser(self)
            return head + data[int(upgrade.args[0]) :]
        return b""

    def _hand_over_websocket(self) -> bool:
        if self._is_answering() or not (
            self.url.startswith(_WEBSOCKETS) and self._should_upgrade()
        ):
            return False
        if self._reading:
            self._reading.cancel()
        self.scope["method"] = self.parser.get_method().decode()
        self.handle_websocket_upgrade()
        return True

    def on_message_begin(self) -> None:
        self._expect_request()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._framing = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_head, self._patience = False, self._timeout
        self._last_request_at = self.loop.time()
        self._unanswered = [c for c in (*self._unanswered, self.cycle) if not c.response_complete]
        if len(self._unanswered) > _MOST_UNANSWERED:
            self._abandon()
            self.transport.abort()
            raise ConnectionAbortedError  # Only this stops the parser.

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing = 0
        if self.parser.should_upgrade():
            return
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
        headers, body = error_reply(error)
        headers |= {"content-length": str(len(body)), "connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.transport.write(STATUS_LINE[error.status] + lines.encode() + b"\r\n" + body)
        self.transport.close()
