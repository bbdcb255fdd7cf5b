"""The routes by which another gateway borrows this one's devices. `Access` checks its key."""

import contextlib
from typing import Any

from litestar import WebSocket, get, websocket
from litestar.datastructures import State
from litestar.exceptions import WebSocketDisconnect
from litestar.params import FromQuery

from infermux.api.http.socket_limits import socket_state
from infermux.api.routes.dependencies import CallerDep, GatewayDep
from infermux.fleet.pool.protocol import LOAN_PATH, OFFER_PATH, Link, LinkLost, Offer

_CLOSED_ERRORS = (OSError, RuntimeError, WebSocketDisconnect)


@get(OFFER_PATH)
async def offer_devices(gateway: GatewayDep, borrower: FromQuery[str] = "") -> Offer:
    """List the devices that another gateway may borrow."""
    return gateway.fleet.lender.offer(borrower)


@websocket(LOAN_PATH)
async def lend_devices(
    socket: WebSocket[None, None, State], gateway: GatewayDep, caller: CallerDep
) -> None:
    async def send(data: str | bytes) -> None:
        message: Any = {
            "type": "websocket.send",
            "text" if isinstance(data, str) else "bytes": data,
        }
        try:
            await socket.send(message)
        except _CLOSED_ERRORS:
            raise LinkLost("its connection closed") from None

    async def receive() -> str | bytes:
        message: Any = await socket.receive()
        if message["type"] == "websocket.disconnect":
            raise LinkLost("its connection closed")
        data: str | bytes = message.get("text") or message.get("bytes") or b""
        return data

    # A loan has its own timeout, and at shutdown it is recalled so that its replies can finish.
    state = socket_state(socket.scope)
    state.is_answering = True
    await socket.accept()
    link = Link(send, receive, gateway.config.pool.timeout)
    await gateway.fleet.lender.lend(link, caller, lambda: state.is_draining)
    with contextlib.suppress(*_CLOSED_ERRORS):
        await socket.close()
