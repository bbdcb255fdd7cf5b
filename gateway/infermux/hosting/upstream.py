"""The one client for OpenAI-style servers, whether we started them or not."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Self

import httpx
import msgspec

from infermux.core.engine import Model
from infermux.core.errors import ContextLengthExceeded, EngineFailed
from infermux.core.events import Event, Started
from infermux.core.request import Request
from infermux.hosting.sse import EventReader
from infermux.hosting.transport import StreamingTransport
from infermux.hosting.upstream_reply import ReplyReader, upstream_error
from infermux.hosting.upstream_request import request_body

LOOKUP_TIMEOUT = 15.0
MAX_DOCUMENT_BYTES = 16 * 2**20


class Upstream(Model):
    """A model behind `base_url`. Use it as an async context manager.

    `timeout` is the longest silence, in seconds, before or within a reply.
    """

    def __init__(
        self, base_url: str, model: str = "", *, api_key: str | None = None, timeout: float = 900
    ) -> None:
        self.model = model
        # The server's window, if it is known.
        self.context: int | None = None
        self._base_url = base_url.rstrip("/")
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._client = httpx.AsyncClient(transport=StreamingTransport(timeout), trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def get(self, path: str) -> Any:
        """The JSON at `path`, which starts at the base URL."""
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT), self._send("GET", path) as response:
                return msgspec.json.decode(await _read(response))
        except (TimeoutError, ValueError, RecursionError):
            raise EngineFailed(
                f"{self._base_url}{path} gave no JSON within {LOOKUP_TIMEOUT:.0f} s.",
                "Check that `source` is the server's OpenAI base URL, which often ends in /v1.",
            ) from None

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        body = request_body(request, self.model)
        # Left out, the cap of a plain completion would be the server's default of 16.
        if request.max_tokens or request.prompt is not None:
            body["max_tokens"] = min(request.max_tokens or 2**31, self.context or 2**20)
        started = False
        while True:
            try:
                async with contextlib.aclosing(self._stream(request, body)) as events:
                    async for event in events:
                        started = True
                        yield event
                return
            except ContextLengthExceeded as error:
                # Some servers refuse a cap that doesn't fit beside the prompt, in the same words.
                if started or error.tokens or not body.get("max_tokens"):
                    raise
                body["max_tokens"] = None

    async def _stream(
        self, request: Request, fields: dict[str, Any]
    ) -> AsyncGenerator[Event, None]:
        path = "/chat/completions" if request.prompt is None else "/completions"
        body = msgspec.json.encode(fields)
        reader, reply, started = EventReader(), ReplyReader(request.logprobs), False
        async with self._send("POST", path, body) as response:
            chunks = response.aiter_raw()
            more = True
            while more:
                chunk = await anext(chunks, None)
                more = chunk is not None
                for data in reader.finish() if chunk is None else reader.feed(chunk):
                    if data in (b"[DONE]", b""):
                        continue
                    # A server may answer 200 and then refuse the prompt in its first chunk.
                    events = reply.feed(data)
                    if not started:
                        started = True
                        yield Started()
                    for event in events:
                        yield event
        for event in reply.finish():
            yield event

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        request = httpx.Request(method, self._base_url + path, headers=self._headers, content=body)
        try:
            response = await self._client.send(request, stream=True)
            async with contextlib.aclosing(response):
                if response.status_code != 200:
                    raise upstream_error(response.status_code, await _read(response))
                yield response
        except httpx.HTTPError as error:
            raise EngineFailed(
                f"The connection to {self._base_url} failed ({error}).",
                "Check that the server is running and can be reached.",
            ) from error


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            raise EngineFailed("The server sent a document of over 16 MiB.", "Check its log.")
    return bytes(body)
