"""The Responses API over a WebSocket.

Each message is served as a POST of its own, through the whole app, so every key and limit holds.
"""

import asyncio
import contextlib
from typing import Any

import msgspec
from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from infermux.api.http.body import parse_json
from infermux.api.http.errors import error_reply, reply
from infermux.api.http.socket_limits import socket_state
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, InvalidRequest, QueueFull, RouteNotFound
from infermux.core.record import LEFT_OUT_HEADER

Json = dict[str, Any]
PATH = "/v1/responses"
_ENDINGS = ("response.completed", "response.incomplete")
_LEFT_OUT = LEFT_OUT_HEADER.encode()
# Messages that may wait for the reply in progress.
_MOST_WAITING = 8


class ResponsesSockets:
    def __init__(self, app: ASGIApp, whole: ASGIApp, gateway: Gateway) -> None:
        self._app, self._whole, self._gateway = app, whole, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != ScopeType.WEBSOCKET:
            await self._app(scope, receive, send)
        elif scope["path"].rstrip("/") == PATH:
            await _Session(self._whole, self._gateway, scope, send).serve(receive)
        else:
            error = RouteNotFound("There is no WebSocket here.", f"Use {PATH}.")
            await reply(scope, send, error.status, *error_reply(error))


class _Session:
    def __init__(self, app: ASGIApp, gateway: Gateway, scope: Scope, send: Send) -> None:
        self._app, self._gateway, self._send = app, gateway, send
        own = ("server", "client", "root_path", "path", "raw_path", "query_string", "asgi")
        headers = [(k, v) for k, v in scope["headers"] if not k.startswith(b"content-")]
        self._scope: Json = {key: value for key, value in scope.items() if key in own}
        self._scope |= {"type": "http", "method": "POST", "scheme": "http", "headers": headers}
        self._scope |= {"http_version": "1.1", "path": PATH, "raw_path": PATH.encode()}
        # The last response's id, and the fields that go on from it. It need not have been stored.
        self._last: tuple[str, Json] | None = None
        self._gone = asyncio.Event()
        # The bytes of the messages that are waiting, and of the last conversation.
        self._held = self._last_bytes = 0
        self._state = socket_state(scope)
        self._state.is_answering = False

    async def serve(self, receive: Receive) -> None:
        await self._send({"type": "websocket.accept", "subprotocol": None, "headers": []})
        waiting: asyncio.Queue[bytes] = asyncio.Queue(_MOST_WAITING)
        worker = asyncio.create_task(self._work(waiting))
        try:
            while (message := dict(await receive()))["type"] != "websocket.disconnect":
                data: Any = message.get("bytes") or message.get("text")
                data = data.encode() if isinstance(data, str) else data or b""
                overfull = self._held and self._held + len(data) > self._gateway.config.limits.body
                if data and (waiting.full() or overfull):
                    await self._fail(QueueFull("Too much is already waiting on this WebSocket."))
                elif data:
                    self._hold(len(data))
                    self._state.is_answering = True
                    waiting.put_nowait(data)
        finally:
            while not waiting.empty():
                waiting.get_nowait()
            self._gone.set()
            waiting.put_nowait(b"")
            await worker

    async def _work(self, waiting: "asyncio.Queue[bytes]") -> None:
        while data := await waiting.get():
            self._hold(-len(data))
            try:
                body = await asyncio.to_thread(parse_json, data, self._gateway.config.limits)
                await self._respond(body)
            except InfermuxError as error:
                await self._fail(error)
            self._state.is_answering = not waiting.empty()

    def _hold(self, size: int) -> None:
        self._held += size
        self._state.held_bytes = self._held + self._last_bytes

    async def _respond(self, body: Json) -> None:
        if body.pop("type", None) != "response.create":
            raise InvalidRequest("The message is not a `response.create`.", param="type")
        asked, given = body.get("previous_response_id"), body.get("input") or []
        if isinstance(given, str):
            body["input"] = given = [{"role": "user", "content": given}]
        if self._last and asked == self._last[0] and isinstance(given, list):
            body |= self._last[1] | {"input": [*self._last[1]["input"], *given]}
        if warms := body.get("generate") is False:
            # The prompt is prefilled, and its one token is not shown.
            body |= {"max_output_tokens": 1, "tool_choice": "auto"}
        request: list[Json] = [
            {"type": "http.request", "body": msgspec.json.encode(body | {"stream": True})}
        ]
        status, count, left_out = 0, 0, ""
        self._last_bytes = len(request[0]["body"])
        self._hold(0)

        async def receive() -> Any:
            if not request:
                await self._gone.wait()
            return request.pop() if request else {"type": "http.disconnect"}

        async def send(message: Any) -> None:
            nonlocal status, count, left_out
            left_out = dict(message.get("headers", ())).get(_LEFT_OUT, b"").decode() or left_out
            status, data = message.get("status", status), message.get("body", b"")
            if data and status != 200:
                await self._refuse(status, data)
            for line in data.split(b"\n") if status == 200 else ():
                event = msgspec.json.decode(line[6:]) if line.startswith(b"data: {") else {}
                if response := event.get("response"):
                    response["previous_response_id"] = asked
                    if event["type"] in _ENDINGS:
                        self._ended(event, body, warms=warms)
                        event |= {"headers": {LEFT_OUT_HEADER: left_out}} if left_out else {}
                if event and (response or not warms):
                    await self._say(event | {"sequence_number": count})
                    count += 1

        scope: Any = self._scope | {"state": {}}
        await self._app(scope, receive, send)

    def _ended(self, event: Json, body: Json, *, warms: bool) -> None:
        response = event["response"]
        if warms:
            event["type"] = _ENDINGS[0]
            response |= {"status": "completed", "incomplete_details": None, "output": []}
        items = [*(body.get("input") or ()), *response["output"]]
        earlier = body.get("previous_response_id")
        if any(item["type"] == "compaction" for item in response["output"]):
            items, earlier = response["output"], None
        self._last = response["id"], {"input": items, "previous_response_id": earlier}

    async def _fail(self, error: InfermuxError) -> None:
        await self._refuse(error.status, error_reply(error)[1])

    async def _refuse(self, status: int, body: bytes) -> None:
        error = msgspec.json.decode(body)["error"]
        if error["param"] == "previous_response_id":
            # Clients send their whole conversation again when they see this.
            error["code"] = "previous_response_not_found"
        await self._say({"type": "error", "status": status, "error": error})

    async def _say(self, event: Json) -> None:
        text = msgspec.json.encode(event).decode()
        with contextlib.suppress(OSError, RuntimeError):  # The client has left.
            await self._send({"type": "websocket.send", "text": text, "bytes": None})
