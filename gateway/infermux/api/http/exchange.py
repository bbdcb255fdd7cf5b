"""One request, from its first byte to its last.

Litestar doesn't cancel a handler when the client leaves, and it cleans a stream up inside a
cancelled scope. So an inference handler returns an `Exchange`, an ASGI app in which one task owns
the request through queueing, loading, prefill and decoding.
"""

import asyncio
import functools
import inspect
import re
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any, Protocol, runtime_checkable
from urllib.parse import quote

from litestar.types import HTTPResponseBodyEvent, Receive, Scope, Send
from msgspec import structs

from infermux.api.dialects.sse import EVENT_STREAM
from infermux.api.http.access import charge_rate
from infermux.api.http.body import BodyBudget, Disconnected, header, read_form, read_json
from infermux.api.http.encodings import decompressing
from infermux.api.http.errors import error_reply, internal_error
from infermux.api.http.side_requests import as_side_request, is_side_request
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import (
    Call,
    CountCall,
    Endpoint,
    GenerateCall,
    LoadCall,
    PieceWriter,
    StreamCall,
    TaskCall,
    Writer,
)
from infermux.core.errors import InfermuxError, ShuttingDown
from infermux.core.events import Event
from infermux.core.operations import GenerateImage, Task
from infermux.core.record import LEFT_OUT_HEADER, Caller, Record
from infermux.request_path.priorities import PRIORITY_HEADER, priority_of, side_request_priority
from infermux.request_path.tally import ReplyTally, count_task
from infermux.request_path.tenants import SALT_HEADER, STORE_HEADER

_JSON = "application/json"
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
# The transcription decoder reads these from the raw form.
_UNDECLARED_FIELDS = ("timestamp_granularities", "timestamp_granularities[]")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")


@runtime_checkable
class _CountsTokens(Protocol):
    """An operation's answer may say how many tokens its input had."""

    tokens: int


class Exchange:
    def __init__(
        self, gateway: Gateway, endpoint: Endpoint, bodies: BodyBudget, caller: Caller
    ) -> None:
        self._gateway, self._endpoint, self._bodies = gateway, endpoint, bodies
        self._record = Record(api=endpoint.name, caller=caller)
        # Set once a stream's headers have gone out.
        self._stream: Writer | PieceWriter | None = None
        self._sending = asyncio.Lock()
        self._quiet_since = 0.0
        self._num_left_out_sent = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, record, self._send = self._gateway, self._record, send
        receive = decompressing(receive, header(scope, b"content-encoding").strip().lower())
        try:
            with (
                recording(gateway, record),
                self._bodies.charging(receive, record.caller, gateway.config.limits) as charged,
            ):
                await self._run(scope, charged)
        except InfermuxError as error:
            await self._send_error(record.caller.told(error, record.id))

    async def _run(self, scope: Scope, receive: Receive) -> None:
        try:
            call = await self._decode(scope, receive)
            charge_rate(scope, _num_replies(call))
            # The engine's generator is closed outside `cancellable`, so nothing cuts that short.
            async with AsyncExitStack() as cleanup:
                with cancellable(self._gateway, self._record, receive):
                    last_bytes = await self._answer(call, cleanup)
            kind = call.content_type if isinstance(call, TaskCall | StreamCall) else _JSON
            await self._finish(200, last_bytes, {"content-type": kind})
        except (InfermuxError, Disconnected):
            raise
        except asyncio.CancelledError:
            _current_task().uncancel()
            raise ShuttingDown("The gateway is shutting down.", "Retry soon.") from None
        except Exception as error:
            raise internal_error(error, id=self._record.id) from None

    async def _decode(self, scope: Scope, receive: Receive) -> Call:
        endpoint, limits = self._endpoint, self._gateway.config.limits
        note_headers(scope, self._record)
        body = await (read_form if endpoint.form else read_json)(scope, receive, limits)
        may_store = body.get("store") is not False
        decoded = endpoint.decode(body, limits, self._record)
        call = await decoded if inspect.isawaitable(decoded) else decoded
        streamed = call.stream if isinstance(call, GenerateCall) else isinstance(call, StreamCall)
        self._record.decoded(streamed=streamed, may_store=may_store)
        if isinstance(call, TaskCall | StreamCall):
            return structs.replace(call, task=_with_unknown_fields(call.task, body, endpoint))
        if isinstance(call, GenerateCall) and is_side_request(scope, call.requests[0]):
            if not header(scope, PRIORITY_HEADER.encode()):
                self._record.prioritised(side_request_priority(self._record.caller))
            return structs.replace(call, requests=tuple(map(as_side_request, call.requests)))
        return call

    async def _answer(self, call: Call, cleanup: AsyncExitStack) -> bytes:
        """Run the call, sending any stream as it comes. Returns the bytes that end the reply."""
        gateway, record = self._gateway, self._record
        match call:
            case GenerateCall():
                return await self._generate(call, cleanup)
            case CountCall():
                return call.render(await gateway.count_tokens(call.request, record))
            case LoadCall():
                await (gateway.unload if call.unload else gateway.load)(call.model, record)
                return call.render()
            case TaskCall():
                try:
                    (answer,) = [one async for one in await gateway.perform(call.task, record)]
                except asyncio.CancelledError:
                    if record.leased is not None:
                        count_task(call.task, 0, record)
                    raise
                tokens = answer.tokens if isinstance(answer, _CountsTokens) else 0
                count_task(call.task, tokens, record)
                return await asyncio.to_thread(call.render, answer)
            case StreamCall():
                pieces = await gateway.perform(call.task, record, in_pieces=True)
                cleanup.push_async_callback(pieces.aclose)
                async for piece in pieces:
                    if data := call.writer.piece(piece):
                        if self._stream is None:
                            await self._start_stream(call.writer, call.content_type)
                        await self._send(_chunk(data))
                return call.writer.end()

    async def _generate(self, call: GenerateCall, cleanup: AsyncExitStack) -> bytes:
        pinging = asyncio.create_task(self._keep_alive(call.writer)) if call.stream else None
        try:
            events = await self._gateway.generate(call.requests, call.n, self._record)
            cleanup.push_async_callback(events.aclose)
            return await self._encode(call, events)
        finally:
            if pinging:
                pinging.cancel()

    async def _encode(self, call: GenerateCall, events: AsyncGenerator[Event, None]) -> bytes:
        kept, tally = [], ReplyTally(self._record)
        async for event in events:
            tally.note(event)
            if call.stream:
                await self._write(call.writer, event)
            else:
                kept.append(event)
        last = call.writer.end() if call.stream else call.writer.whole(kept)
        if call.save:
            await call.save()
        return last

    async def _keep_alive(self, writer: Writer) -> None:
        """Ping a quiet stream. Headers wait up to `hold_headers`, so that errors keep a status."""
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
        """Send an event, or a keep-alive for None. Encoded under the lock: dialects number them."""
        async with self._sending:
            data = b""
            if self._stream is None:
                await self._start_stream(writer, self._endpoint.stream_type or EVENT_STREAM)
                data = writer.begin()
            if data := data + (writer.keep_alive() if event is None else writer.event(event)):
                await self._send(_chunk(data))
                self._quiet_since = time.monotonic()

    async def _start_stream(self, writer: Writer | PieceWriter, content_type: str) -> None:
        await self._start(200, {"content-type": content_type, **_STREAM_HEADERS})
        self._stream, self._quiet_since = writer, time.monotonic()

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        record = self._record
        headers["x-request-id"] = record.id
        if record.engine:
            headers |= _route_headers(record.variant, record.engine, record.device)
        if record.left_out and status == 200:
            headers[LEFT_OUT_HEADER] = ", ".join(record.left_out)
        self._num_left_out_sent = len(record.left_out)
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _finish(self, status: int, data: bytes, headers: dict[str, str]) -> None:
        if self._stream is None:
            await self._start(status, headers | {"content-length": str(len(data))})
        elif self._endpoint.stream_type == EVENT_STREAM and (
            late := self._record.left_out[self._num_left_out_sent :]
        ):
            # The headers have gone, so a comment in the stream says what they could not.
            data = f": {LEFT_OUT_HEADER}: {', '.join(late)}\n\n".encode() + data
        await self._send(_chunk(data, more=False))

    async def _send_error(self, error: InfermuxError) -> None:
        dialect = self._gateway.plugins.dialect_at(self._endpoint.path)
        headers, body = error_reply(error, dialect)
        last_bytes = self._stream.error(error) if self._stream else body
        # With None the connection is cut, so that half a file is not taken for the whole.
        if last_bytes is not None:
            await self._finish(error.status, last_bytes, headers)


@functools.lru_cache(maxsize=1024)
def _route_headers(variant: str, engine: str, device: str) -> dict[str, str]:
    route = {"variant": variant, "engine": engine, "device": device}
    return {f"x-infermux-{name}": quote(value, safe=":,/@+") for name, value in route.items()}


@contextmanager
def recording(gateway: Gateway, record: Record) -> Iterator[None]:
    """Note how a request ends, and count and log it. A disconnect ends the block quietly."""
    try:
        yield
    except Disconnected:
        record.abandoned()
    except InfermuxError as error:
        record.failed(error)
        raise
    finally:
        gateway.ended(record)


@contextmanager
def cancellable(gateway: Gateway, record: Record, receive: Receive | None) -> Iterator[None]:
    """Raise `Cancelled` if an admin cancels the request, or `Disconnected` if the client leaves."""
    owner, reasons = _current_task(), list[Exception]()

    # `interruptible` cancels one loop iteration later. By then a stream that was waiting for a
    # slow reader has resumed, and its writes to a closed socket never yield to the loop.
    def interrupt(reason: Exception) -> None:
        if not reasons:
            reasons.append(reason)
            owner.cancel()

    async def watch() -> None:
        if receive:
            while not (await receive())["type"].endswith(".disconnect"):
                pass
            interrupt(Disconnected())

    watching = asyncio.create_task(watch())
    gateway.activity.interrupts[record.id] = interrupt
    try:
        yield
    except asyncio.CancelledError:
        if not reasons or owner.uncancel():
            raise
        raise reasons.pop() from None
    finally:
        del gateway.activity.interrupts[record.id]
        watching.cancel()


def note_headers(scope: Scope, record: Record) -> None:
    """Give the record the request's priority, and the headers to pass on to a server."""
    relay = {"via": header(scope, b"via")}
    priority = priority_of(record.caller, header(scope, PRIORITY_HEADER.encode()))
    if priority != "normal":
        relay[PRIORITY_HEADER] = priority
    if salt := header(scope, SALT_HEADER.encode()):
        relay[SALT_HEADER] = salt
    if _TRACEPARENT.fullmatch(parent := header(scope, b"traceparent")):
        relay["traceparent"] = parent
        if _TRACESTATE.fullmatch(state := header(scope, b"tracestate")):
            relay["tracestate"] = state
    record.received(priority, relay, may_store=header(scope, STORE_HEADER.encode()) != "false")


def _chunk(data: bytes, *, more: bool = True) -> HTTPResponseBodyEvent:
    return {"type": "http.response.body", "body": data, "more_body": more}


def _with_unknown_fields(task: Task, body: dict[str, Any], endpoint: Endpoint) -> Task:
    """Put the body's fields that the endpoint does not declare in the task's `extra`."""
    if not (known := getattr(endpoint.body, "__struct_encode_fields__", ())):
        return task
    unknown = body.keys() - {*known, *_UNDECLARED_FIELDS}
    return structs.replace(task, extra={name: body[name] for name in sorted(unknown)})


def _num_replies(call: Call) -> int:
    if isinstance(call, GenerateCall):
        return len(call.requests) * call.n
    if isinstance(call, TaskCall | StreamCall) and isinstance(call.task, GenerateImage):
        return call.task.count
    return 1


def _current_task() -> "asyncio.Task[object]":
    task = asyncio.current_task()
    assert task
    return task
