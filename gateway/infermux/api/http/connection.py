"""Limits on a connection, which uvicorn leaves to a proxy: no client can hold one for ever."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from infermux.api.http.corking import CorkedTransport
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
from infermux.fleet.pool.protocol import LOAN_PATH
from infermux.system.descriptors import connection_limit

_WEBSOCKET_PATHS = (b"/upstream/", b"/v1/responses", LOAN_PATH.encode())
_MAX_HEAD_BYTES = 64 * 1024
# uvicorn would queue any number of pipelined requests.
_MAX_PIPELINED_REQUESTS = 64
# A request's read timeout is extended by one second for each so many bytes received.
_MIN_BYTES_PER_SECOND = 16 * 1024


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Callable[[], Limits], **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits()
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._in_head = True
        self._received = self._credited = 0
        # The bytes of the head so far. In a body, the bytes since its last chunk, such as trailers.
        self._framing_bytes = 0
        # How much longer this reply may wait for the client to read, in all.
        self._write_seconds_left = self._timeout = min(self._limits.client_timeout, 2**31)
        self._paused_at = 0.0
        self._unanswered: list[Any] = []
        # Not the loop's time, in which connections of the same millisecond would tie.
        self._last_request_at = time.perf_counter()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(CorkedTransport(transport))  # type: ignore[arg-type]
        self._start_read_timer()
        if len(self.connections) > self._limits.connections:
            cause = f"The gateway already has {self._limits.connections} connections."
            error = QueueFull(cause, "Retry, or raise `limits.connections`.")
        elif len(self.connections) > (most := connection_limit()):
            cause = f"The gateway has file descriptors for only {most} connections."
            error = QueueFull(cause, "Retry, or raise its hard limit (`ulimit -Hn`).")
        else:
            return
        if not self._close_idlest(error):
            self._refuse(error)

    def _close_idlest(self, error: QueueFull) -> bool:
        """Make room by closing an idle connection, if there is one. Returns whether there was.

        Otherwise one client could lock out all others, by connecting and waiting. This closes the
        oldest of the key with the most idle connections. Keyless connections count as one key's.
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
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()
        self._disconnect_unanswered()
        super().connection_lost(exc)

    def _disconnect_unanswered(self) -> None:
        """Tell every pipelined request of the disconnect. uvicorn tells only the last."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._start_read_timer()
        self._received += len(data)
        while data and not self.transport.is_closing():
            # The parser gets no more than a head may have, however much arrived at once.
            room = _MAX_HEAD_BYTES - self._framing_bytes if self._in_head else len(data)
            data = self._parse(data[:room]) + data[room:]
            if self._framing_bytes >= _MAX_HEAD_BYTES:
                cause = "The request's headers are over 64 KiB."
                self._refuse(RequestTooLarge(cause, "Send fewer."))

    def _parse(self, data: bytes) -> bytes:
        """Feed the parser, and return any bytes that must be fed again."""
        self._framing_bytes += len(data)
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
            self.url.startswith(_WEBSOCKET_PATHS) and self._should_upgrade()
        ):
            return False
        if self._read_timer:
            self._read_timer.cancel()
        self.scope["method"] = self.parser.get_method().decode()
        self.handle_websocket_upgrade()
        return True

    def on_message_begin(self) -> None:
        self._start_read_timer()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._framing_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_head, self._write_seconds_left = False, self._timeout
        self._last_request_at = time.perf_counter()
        self._unanswered = [c for c in (*self._unanswered, self.cycle) if not c.response_complete]
        if len(self._unanswered) > _MAX_PIPELINED_REQUESTS:
            self._disconnect_unanswered()
            self.transport.abort()
            raise ConnectionAbortedError  # Only this stops the parser.

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer, self._in_head, self._received, self._credited = None, True, 0, 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._write_seconds_left, self.transport.abort)
        self._paused_at = self.loop.time()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
            self._write_seconds_left -= self.loop.time() - self._paused_at

    def _start_read_timer(self) -> None:
        if not self._read_timer:
            self._read_timer = self.loop.call_later(self._timeout, self._on_read_timeout)

    def _on_read_timeout(self) -> None:
        earned = (self._received - self._credited) / _MIN_BYTES_PER_SECOND
        self._credited = self._received
        if earned >= 1 or self.flow.read_paused or (self._in_head and self._is_answering()):
            wait = min(earned, self._timeout) if earned >= 1 else self._timeout
            self._read_timer = self.loop.call_later(wait, self._on_read_timeout)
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
