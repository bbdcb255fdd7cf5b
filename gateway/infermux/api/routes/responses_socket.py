"""The Responses API over a WebSocket.

Each message is served as a POST of its own, through the whole app, so every key and limit holds.
"""

import asyncio
import contextlib
from typing import Any

import msgspec
from litestar import WebSocket, websocket
from litestar.datastructures import State
from litestar.exceptions import WebSocketDisconnect

from infermux.api.http.body import parse_json
from infermux.api.http.errors import error_reply
from infermux.api.http.socket_limits import RESPONSES_PATH, socket_state
from infermux.api.routes.dependencies import GatewayDep
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, InvalidRequest, QueueFull
from infermux.core.record import LEFT_OUT_HEADER

Json = dict[str, Any]
_FINAL_EVENTS = ("response.completed", "response.incomplete")
_LEFT_OUT = LEFT_OUT_HEADER.encode()
_MAX_WAITING_MESSAGES = 8


@websocket(RESPONSES_PATH)
async def responses_socket(socket: WebSocket[None, None, State], gateway: GatewayDep) -> None:
    await socket.accept()
    await _Session(socket, gateway).serve()


class _Session:
    def __init__(self, socket: WebSocket[None, None, State], gateway: Gateway) -> None:
        self._socket, self._gateway, scope = socket, gateway, socket.scope
        copied = ("server", "client", "root_path", "query_string", "asgi")
        headers = [(k, v) for k, v in scope["headers"] if not k.startswith(b"content-")]
        self._scope: Json = {key: value for key, value in scope.items() if key in copied}
        self._scope |= {"type": "http", "method": "POST", "scheme": "http", "headers": headers}
        self._scope |= {"http_version": "1.1", "path": RESPONSES_PATH}
        self._scope["raw_path"] = RESPONSES_PATH.encode()
        # The last response's id, and the fields that continue from it, even if it was not stored.
        self._last: tuple[str, Json] | None = None
        self._disconnected = asyncio.Event()
        self._waiting_bytes = self._last_bytes = 0
        self._state = socket_state(scope)
        self._state.is_answering = False

    async def serve(self) -> None:
        waiting: asyncio.Queue[bytes] = asyncio.Queue(_MAX_WAITING_MESSAGES)
        worker = asyncio.create_task(self._work(waiting))
        try:
            while (message := dict(await self._socket.receive()))["type"] != "websocket.disconnect":
                data: Any = message.get("bytes") or message.get("text")
                data = data.encode() if isinstance(data, str) else data or b""
                limit = self._gateway.config.limits.body
                overfull = self._waiting_bytes and self._waiting_bytes + len(data) > limit
                if data and (waiting.full() or overfull):
                    await self._fail(QueueFull("Too much is already waiting on this WebSocket."))
                elif data:
                    self._add_waiting_bytes(len(data))
                    self._state.is_answering = True
                    waiting.put_nowait(data)
        finally:
            while not waiting.empty():
                waiting.get_nowait()
            self._disconnected.set()
            waiting.put_nowait(b"")
            await worker

    async def _work(self, waiting: "asyncio.Queue[bytes]") -> None:
        while data := await waiting.get():
            self._add_waiting_bytes(-len(data))
            try:
                body = await asyncio.to_thread(parse_json, data, self._gateway.config.limits)
                await self._respond(body)
            except InfermuxError as error:
                await self._fail(error)
            self._state.is_answering = not waiting.empty()

    def _add_waiting_bytes(self, size: int) -> None:
        self._waiting_bytes += size
        self._state.held_bytes = self._waiting_bytes + self._last_bytes

    async def _respond(self, body: Json) -> None:
        if body.pop("type", None) != "response.create":
            raise InvalidRequest("The message is not a `response.create`.", param="type")
        asked, given = body.get("previous_response_id"), body.get("input") or []
        if isinstance(given, str):
            body["input"] = given = [{"role": "user", "content": given}]
        if self._last and asked == self._last[0] and isinstance(given, list):
            body |= self._last[1] | {"input": [*self._last[1]["input"], *given]}
        if is_warm_up := body.get("generate") is False:
            # A warm-up prefills the prompt. Its one token is not sent to the client.
            body |= {"max_output_tokens": 1, "tool_choice": "auto"}
        unsent = [msgspec.json.encode(body | {"stream": True})]
        status, count, left_out = 0, 0, ""
        self._last_bytes = len(unsent[0])
        self._add_waiting_bytes(0)

        async def receive() -> Any:
            if unsent:
                return {"type": "http.request", "body": unsent.pop()}
            await self._disconnected.wait()
            return {"type": "http.disconnect"}

        async def send(message: Any) -> None:
            nonlocal status, count, left_out
            left_out = dict(message.get("headers", ())).get(_LEFT_OUT, b"").decode() or left_out
            status, data = message.get("status", status), message.get("body", b"")
            if data and status != 200:
                await self._send_error(status, data)
            for line in data.split(b"\n") if status == 200 else ():
                event = msgspec.json.decode(line[6:]) if line.startswith(b"data: {") else {}
                if response := event.get("response"):
                    response["previous_response_id"] = asked
                    if event["type"] in _FINAL_EVENTS:
                        self._remember(event, body, is_warm_up=is_warm_up)
                        event |= {"headers": {LEFT_OUT_HEADER: left_out}} if left_out else {}
                if event and (response or not is_warm_up):
                    await self._send_event(event | {"sequence_number": count})
                    count += 1

        scope: Any = self._scope | {"state": {}}
        await self._socket.app(scope, receive, send)

    def _remember(self, event: Json, body: Json, *, is_warm_up: bool) -> None:
        response = event["response"]
        if is_warm_up:
            event["type"] = _FINAL_EVENTS[0]
            response |= {"status": "completed", "incomplete_details": None, "output": []}
        items = [*(body.get("input") or ()), *response["output"]]
        earlier = body.get("previous_response_id")
        if any(item["type"] == "compaction" for item in response["output"]):
            items, earlier = response["output"], None
        self._last = response["id"], {"input": items, "previous_response_id": earlier}

    async def _fail(self, error: InfermuxError) -> None:
        await self._send_error(error.status, error_reply(error)[1])

    async def _send_error(self, status: int, body: bytes) -> None:
        error = msgspec.json.decode(body)["error"]
        if error["param"] == "previous_response_id":
            # Clients send their whole conversation again when they see this.
            error["code"] = "previous_response_not_found"
        await self._send_event({"type": "error", "status": status, "error": error})

    async def _send_event(self, event: Json) -> None:
        with contextlib.suppress(OSError, RuntimeError, WebSocketDisconnect):  # The client left.
            await self._socket.send_text(msgspec.json.encode(event).decode())
