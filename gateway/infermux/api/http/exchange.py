"""One request, from its first byte to its last.

Litestar doesn't cancel a handler when the client leaves, and it cleans a stream up inside a
cancelled scope. So generation routes hand everything to this ASGI response, in which one task owns
the request through queueing, loading, prefill and decoding.
"""

import asyncio
import contextlib
import inspect
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import structlog
from litestar.response.base import ASGIResponse
from litestar.types import Receive, Scope, Send
from msgspec import structs

from infermux.api.dialects.sse import EVENT_STREAM
from infermux.api.http.access import count_as
from infermux.api.http.body import BodyBudget, Disconnected, header, read_form, read_json
from infermux.api.http.encodings import decompressing
from infermux.api.http.errors import error_reply
from infermux.api.http.keys import caller_of
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import (
    CountCall,
    Endpoint,
    GenerateCall,
    LoadCall,
    PieceWriter,
    StreamCall,
    TaskCall,
    Writer,
)
from infermux.core.errors import Cancelled, InfermuxError, ShuttingDown
from infermux.core.events import Event, Finish, ReasoningDelta, Started, Usage
from infermux.core.limits import Limits
from infermux.core.operations import GenerateImage, Task
from infermux.core.record import LEFT_OUT_HEADER, Record
from infermux.request_path import tenants
from infermux.request_path.priorities import HEADER, priority_of

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_READ_APART = ("timestamp_granularities", "timestamp_granularities[]")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")

log = structlog.get_logger()


class Exchange(ASGIResponse):
    def __init__(self, gateway: Gateway, endpoint: Endpoint, bodies: BodyBudget) -> None:
        self._bodies = bodies
        self._gateway = gateway
        self._endpoint = endpoint
        self._record = Record(api=endpoint.name)
        # Set once a stream's headers have gone out.
        self._stream: Writer | PieceWriter | None = None
        self._sending = asyncio.Lock()
        self._quiet_since = 0.0
        self._num_left_out_sent = 0
        # Set if the client has left, or an admin has cancelled the request.
        self._ending: Disconnected | Cancelled | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, limits = send, self._gateway.config.limits
        self._record.caller = caller_of(scope)
        receive = decompressing(receive, header(scope, b"content-encoding").strip().lower())
        with self._bodies.charging(receive, self._record.caller, limits) as charged:
            await self._run(scope, charged, limits)

    async def _run(self, scope: Scope, receive: Receive, limits: Limits) -> None:
        try:
            note_headers(scope, self._record)
            body = await (read_form if self._endpoint.form else read_json)(scope, receive, limits)
            if body.get("store") is False:
                self._record.may_store = False
            decoded = self._endpoint.decode(body, limits, self._record)
            call = await decoded if inspect.isawaitable(decoded) else decoded
            if isinstance(call, TaskCall | StreamCall):
                call = structs.replace(call, task=_with_extra(call.task, body, self._endpoint))
            del body, decoded
            count_as(scope, _replies(call))
            if isinstance(call, CountCall):
                with self._cancellable(receive):
                    count = await self._gateway.count_tokens(call.request, self._record)
                await self._last(200, call.render(count))
            elif isinstance(call, LoadCall):
                await self._load(call, receive)
                await self._last(200, call.render())
            elif isinstance(call, TaskCall):
                reply = await self._perform(call, receive)
                await self._last(200, reply, {"content-type": call.content_type})
            elif isinstance(call, StreamCall):
                await self._perform_in_pieces(call, receive)
                await self._last(200, call.writer.end(), {"content-type": call.content_type})
            else:
                await self._last(200, await self._serve(call, receive))
        except InfermuxError as error:
            await self._fail(error)
        except Disconnected:
            self._record.outcome = "cancelled"
        except asyncio.CancelledError:
            _this_task().uncancel()
            if isinstance(self._ending, Disconnected):
                self._record.outcome = "cancelled"
            else:
                await self._fail(
                    self._ending or ShuttingDown("The gateway is shutting down.", "Retry soon.")
                )
        except Exception:
            log.exception("request failed", id=self._record.id)
            await self._fail(InfermuxError("The gateway failed.", "Its log has the details."))
        finally:
            self._gateway.ended(self._record)

    async def _load(self, call: LoadCall, receive: Receive) -> None:
        with self._cancellable(receive):
            change = self._gateway.unload if call.unload else self._gateway.load
            await change(call.model, self._record)

    async def _perform(self, call: TaskCall, receive: Receive) -> bytes:
        with self._cancellable(receive):
            (answer,) = [one async for one in await self._gateway.perform(call.task, self._record)]
            self._record.usage = Usage(getattr(answer, "tokens", 0))
            return await asyncio.to_thread(call.render, answer)

    async def _perform_in_pieces(self, call: StreamCall, receive: Receive) -> None:
        self._record.streamed, pieces = True, None
        try:
            with self._cancellable(receive):
                pieces = await self._gateway.perform(call.task, self._record, in_pieces=True)
                async for piece in pieces:
                    await self._write_piece(call, call.writer.piece(piece))
        finally:
            if pieces:
                await pieces.aclose()

    async def _write_piece(self, call: StreamCall, data: bytes) -> None:
        if data:
            if self._stream is None:
                kind = b"content-type", call.content_type.encode()
                await self._start(200, [kind, *_STREAM_HEADERS])
                self._stream = call.writer
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _serve(self, call: GenerateCall, receive: Receive) -> bytes:
        """Run the request, and return the last bytes of its reply."""
        self._record.streamed, events = call.stream, None
        pinging = asyncio.create_task(self._keep_alive(call.writer)) if call.stream else None
        try:
            with self._cancellable(receive):
                events = await self._gateway.generate(call.requests, call.n, self._record)
                return await self._relay(call, events)
        finally:
            if pinging:
                pinging.cancel()
            if events:
                await events.aclose()

    async def _relay(self, call: GenerateCall, events: AsyncGenerator[Event, None]) -> bytes:
        kept, thoughts = [], Counter[int]()
        async for event in events:
            if isinstance(event, Finish):
                # A server that counts no reasoning sends about a token of it at a time.
                count = event.usage.reasoning or min(thoughts[event.index], event.usage.completion)
                self._record.usage += structs.replace(event.usage, reasoning=count)
            elif not isinstance(event, Started):
                self._record.pieces += 1
                if isinstance(event, ReasoningDelta):
                    thoughts[event.index] += 1
            if call.stream:
                await self._write(call.writer, event)
            else:
                kept.append(event)
        last = call.writer.end() if call.stream else call.writer.whole(kept)
        if call.save:
            await call.save()
        return last

    @contextlib.contextmanager
    def _cancellable(self, receive: Receive) -> Iterator[None]:
        """By the client's leaving, or by an admin. Neither can cut short a clean-up after it."""
        owner = _this_task()

        def end(why: Disconnected | Cancelled) -> None:
            if self._ending is None:
                self._ending = why
                owner.cancel()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            end(Disconnected())

        watching = asyncio.create_task(watch())
        self._record.cancel = lambda: end(Cancelled.by_admin())
        try:
            yield
        finally:
            self._record.cancel = None
            watching.cancel()

    async def _keep_alive(self, writer: Writer) -> None:
        """Headers wait for the engine, so that errors keep their status; but not for ever."""
        server = self._gateway.config.server
        pause = max(server.keep_alive, 0.01)
        while True:
            due = self._record.arrived + server.hold_headers
            if self._stream:
                due = self._quiet_since + pause
            if (wait := due - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, pause, 3600))
            else:
                await self._write(writer, None)

    async def _write(self, writer: Writer, event: Event | None) -> None:
        """Send an event, or else a keep-alive. It is encoded only now: dialects may number them."""
        async with self._sending:
            data = b""
            if self._stream is None:
                kind = self._endpoint.stream_type or EVENT_STREAM
                await self._start(200, [(b"content-type", kind.encode()), *_STREAM_HEADERS])
                self._stream, self._quiet_since = writer, time.monotonic()
                data = writer.begin()
            if data := data + (writer.keep_alive() if event is None else writer.event(event)):
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
                self._quiet_since = time.monotonic()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        record = self._record
        headers = [*headers, (b"x-request-id", record.id.encode())]
        if record.engine:
            for name in ("variant", "engine", "device"):
                value = quote(getattr(record, name), safe=":,/@+")
                headers.append((f"x-infermux-{name}".encode(), value.encode()))
        if record.left_out and status == 200:
            headers.append((LEFT_OUT_HEADER.encode(), ", ".join(record.left_out).encode()))
        self._num_left_out_sent = len(record.left_out)
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _last(self, status: int, data: bytes, extra: Mapping[str, str] = {}) -> None:
        if self._stream is None:
            headers = {
                "content-type": "application/json",
                "content-length": str(len(data)),
                **extra,
            }
            await self._start(status, [(k.encode(), v.encode()) for k, v in headers.items()])
        elif self._endpoint.stream_type == EVENT_STREAM and (
            late := self._record.left_out[self._num_left_out_sent :]
        ):
            # The headers have gone, so a comment in the stream says what they could not.
            data = f": {LEFT_OUT_HEADER}: {', '.join(late)}\n\n".encode() + data
        await self._send({"type": "http.response.body", "body": data, "more_body": False})

    async def _fail(self, error: InfermuxError) -> None:
        self._record.failed(error)
        error = self._record.caller.told(error, self._record.id)
        if self._stream:
            # Otherwise the connection is cut, so that half a file is not taken for the whole.
            if (last := self._stream.error(error)) is not None:
                await self._last(error.status, last)
        else:
            headers, body = error_reply(
                error, self._gateway.plugins.dialect_at(self._endpoint.path)
            )
            await self._last(error.status, body, headers)


def _with_extra(task: Task, body: dict[str, Any], endpoint: Endpoint) -> Task:
    """The task, with those fields of its request that the route does not know."""
    if not (known := getattr(endpoint.body, "__struct_encode_fields__", ())):
        return task
    unknown = body.keys() - {*known, *_READ_APART}
    return structs.replace(task, extra={name: body[name] for name in sorted(unknown)})


def _replies(call: object) -> int:
    if isinstance(call, GenerateCall):
        return len(call.requests) * call.n
    task = getattr(call, "task", None)
    return task.count if isinstance(task, GenerateImage) else 1


def note_headers(scope: Scope, record: Record) -> None:
    """Its priority, and the headers to pass on to an engine that is a server."""
    record.relay = relay = {"via": header(scope, b"via")}
    record.priority = priority_of(record.caller, header(scope, HEADER.encode()))
    if record.priority != "normal":
        relay[HEADER] = record.priority
    record.may_store = header(scope, tenants.STORE_HEADER.encode()) != "false"
    if salt := header(scope, tenants.HEADER.encode()):
        relay[tenants.HEADER] = salt
    if _TRACEPARENT.fullmatch(parent := header(scope, b"traceparent")):
        relay["traceparent"] = parent
        if _TRACESTATE.fullmatch(state := header(scope, b"tracestate")):
            relay["tracestate"] = state


def _this_task() -> "asyncio.Task[object]":
    task = asyncio.current_task()
    assert task
    return task
