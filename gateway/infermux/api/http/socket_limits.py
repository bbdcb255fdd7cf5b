"""The limits of a request, applied to a WebSocket for as long as it is open."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from litestar.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from infermux.api.http import keys
from infermux.api.http.body import BodyBudget
from infermux.api.http.errors import error_reply, reply
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import (
    InfermuxError,
    InvalidApiKey,
    QueueFull,
    RateLimited,
    RequestTimeout,
    RouteNotFound,
    ShuttingDown,
)
from infermux.core.interrupts import Interrupt, interruptible
from infermux.fleet.pool.protocol import LOAN_PATH

RESPONSES_PATH = "/v1/responses"
_CHECK_SECONDS = 0.25
# At shutdown, a server's reply is taken to have ended once it has sent nothing for this long.
_REPLY_GAP_SECONDS = 5
_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013
# WebSocket close codes, by HTTP status.
_CLOSE_CODES = {408: 1000, 429: _TRY_AGAIN_LATER, 503: 1012}
_MAX_REASON_BYTES = 123


@dataclass
class SocketState:
    """The state that SocketProtocol, SocketLimits and a socket's route share."""

    is_draining: bool = False
    # Whether the route is answering a message. None if it cannot tell, as a relay cannot.
    is_answering: bool | None = None
    # The bytes of earlier messages that the route still holds.
    held_bytes: int = 0
    # Called with the size of the message that is arriving. Raises QueueFull if it does not fit.
    charge: Callable[[int], None] = lambda _: None


def socket_state(scope: Scope) -> SocketState:
    state: SocketState = scope["state"].setdefault("socket", SocketState())
    return state


class SocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's protocol closes every socket at shutdown, and buffers messages with no budget."""

    _arriving_bytes = 0

    def shutdown(self) -> None:
        if self.close_sent or not self.handshake_initiated:
            super().shutdown()
        else:
            self._state().is_draining = True

    def start_keepalive(self) -> None:
        # A loan has a heartbeat of its own. A ping's answer could wait behind its weights.
        if not self.scope["path"].startswith(LOAN_PATH):
            super().start_keepalive()

    def data_received(self, data: bytes) -> None:
        self._arriving_bytes += len(data)
        super().data_received(data)
        if self.handshake_initiated and not self.transport.is_closing():
            try:
                self._state().charge(self._arriving_bytes)
            except QueueFull as error:
                self.conn.fail(_TRY_AGAIN_LATER, _reason(error))
                self.transport.write(b"".join(self.conn.data_to_send()))
                self.close_sent = True
                self.transport.close()

    def send_receive_event_to_app(self) -> None:
        self._arriving_bytes = 0
        super().send_receive_event_to_app()

    def _state(self) -> SocketState:
        scope: Any = self.scope
        return socket_state(scope)


class SocketLimits:
    """Closes a socket when its key is revoked or over its rate, when it is idle, or at shutdown."""

    def __init__(self, gateway: Gateway, bodies: BodyBudget, scope: Scope) -> None:
        self._gateway, self._bodies, self._scope = gateway, bodies, scope
        self._state, self._server = socket_state(scope), gateway.config.server
        # Whether the handshake has been accepted or refused.
        self._has_answered = False
        self._last_message_at, self._client_spoke_last = time.monotonic(), False

    async def run(self, app: ASGIApp, receive: Receive, send: Send) -> None:
        async def receiving() -> Any:
            message = await receive()
            if message["type"] == "websocket.receive":
                self._last_message_at, self._client_spoke_last = time.monotonic(), True
                if error := self._revoked_key_error() or self._rate_error():
                    end(error)
                    # The route never gets the message. It is about to be cancelled.
                    await asyncio.Future()
            return message

        async def sending(message: Any) -> None:
            self._has_answered = True
            await send(message)
            self._last_message_at, self._client_spoke_last = time.monotonic(), False

        caller, limits = keys.caller_of(self._scope), self._gateway.config.limits
        path = self._scope["path"]
        try:
            # Litestar would refuse a socket that has no route with a bare 403.
            if path.rstrip("/") not in (RESPONSES_PATH, LOAN_PATH) and not path.startswith(
                "/upstream/"
            ):
                raise RouteNotFound("There is no WebSocket here.", f"Use {RESPONSES_PATH}.")
            with self._bodies.account(caller, limits) as hold:
                self._state.charge = lambda size: hold(size + self._state.held_bytes)
                async with interruptible() as end:
                    watching = asyncio.create_task(self._watch(end))
                    try:
                        await app(self._scope, receiving, sending)
                    finally:
                        watching.cancel()
                        self._state.charge = lambda _: None
        except InfermuxError as error:
            if self._has_answered:
                await close_socket(send, error)
            else:
                with contextlib.suppress(OSError, RuntimeError):  # The client has left.
                    await reply(self._scope, send, error.status, *error_reply(error))

    async def _watch(self, end: Interrupt) -> None:
        while not (error := self._revoked_key_error() or self._idle_error()):  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_SECONDS)
        end(error)

    def _revoked_key_error(self) -> InfermuxError | None:
        """Return an error if a reload has removed the socket's key, or changed its rights."""
        before, self._server = self._server, self._gateway.config.server
        if before is self._server:
            return None
        was = keys.caller_of(self._scope)
        key = keys.key_of(keys.given_keys(self._scope), self._server)
        now = keys.caller_with(key, self._scope, self._server)
        rights = [
            (c.identity, c.models, c.is_admin, c.reads_all_metrics, c.may_borrow)
            for c in (was, now)
        ]
        changed = rights[0] != rights[1]
        return InvalidApiKey("The key has been changed.", "Connect again.") if changed else None

    def _rate_error(self) -> InfermuxError | None:
        """Charge an /upstream message to the key's rate. Responses charges each as a POST."""
        try:
            self._scope["state"].get("spend", lambda: None)()
        except RateLimited as error:
            return error
        return None

    def _idle_error(self) -> InfermuxError | None:
        state, silence = self._state, time.monotonic() - self._last_message_at
        if state.is_answering or not self._has_answered:
            return None
        has_replied = not self._client_spoke_last and silence > _REPLY_GAP_SECONDS
        if state.is_draining and (state.is_answering is False or has_replied):
            return ShuttingDown("The gateway is shutting down.", "Retry soon.")
        if silence > self._gateway.config.limits.client_timeout:
            cause = "The socket was silent for too long."
            return RequestTimeout(cause, "Connect again, or raise `limits.client_timeout`.")
        return None


async def close_socket(send: Send, error: InfermuxError) -> None:
    code = _CLOSE_CODES.get(error.status, _POLICY_VIOLATION)
    with contextlib.suppress(OSError, RuntimeError):  # The socket is closed already.
        await send({"type": "websocket.close", "code": code, "reason": _reason(error)})


def _reason(error: InfermuxError) -> str:
    return error.message.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
