"""The one client for OpenAI-style servers, whether we started them or not."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import httpx
import msgspec
from msgspec import structs

from infermux.core.engine import Model, ServerAddress
from infermux.core.errors import (
    ContextLengthExceeded,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
)
from infermux.core.events import Event, GenerationStats, Started
from infermux.core.operations import (
    Detokenize,
    Embed,
    Embeddings,
    GenerateImage,
    Images,
    Rerank,
    Scores,
    Speak,
    Speech,
    Task,
    Tokenize,
    Tokenized,
    Transcribe,
    Transcript,
    Translate,
)
from infermux.core.record import LEFT_OUT_HEADER
from infermux.core.request import Request
from infermux.media.speech import wav_as
from infermux.runtime.encoders import check_own_ids
from infermux.runtime.upstream import tasks, tokens
from infermux.runtime.upstream.reply import ReplyReader, unless_a_page, upstream_error
from infermux.runtime.upstream.request import request_body
from infermux.runtime.upstream.sse import EventReader

LOOKUP_TIMEOUT = 15.0
MAX_DOCUMENT_BYTES = 64 * 2**20


class _Templates(msgspec.Struct):
    chat_template: str = ""
    chat_template_tool_use: str = ""


class Upstream(Model):
    """A model behind `base_url`, or behind its path on a Unix `socket`.

    Use it as an async context manager. `timeout` is the longest silence, in seconds, before or
    within a reply. A subclass may override `adapt` and `error` for its server's quirks.
    """

    # Whether it reranks with a classifier's raw output. Otherwise the first use shows that.
    scores_are_logits = False
    # Whether the server puts the model's prompt before an embedder's input, given its name.
    adds_prompts = False
    # Whether it keeps its prefix cache apart by vLLM's `cache_salt`.
    takes_cache_salt = False
    # Second names under which fields are sent. A server of unknown kind gets both usual spellings.
    field_aliases: Mapping[str, str] = MappingProxyType({"repetition_penalty": "repeat_penalty"})
    leaves_markup = True

    def __init__(
        self,
        base_url: str,
        model: str = "",
        *,
        api_key: str | None = None,
        timeout: float = 900,
        socket: Path | None = None,
    ) -> None:
        # aiohttp is a fifth of the time that a command or an isolated engine would take to start.
        from infermux.runtime.upstream.transport import StreamingTransport

        self.model = model
        # The server's window, if it is known.
        self.context: int | None = None
        # The tokens that its tokenizer puts around an input, once it has said.
        self._markers: list[int] | None = None
        self._scale_known = False
        self.base_url = base_url.rstrip("/")
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        url = httpx.URL(base_url)
        self.address = ServerAddress(f"{url.scheme}://{url.netloc.decode()}", socket, self._headers)
        # httpx's client would add cookies, redirects and proxies, at a fifth of a request's cost.
        self._transport = StreamingTransport(timeout, socket)
        self._url = functools.cache(lambda path: httpx.URL(self.base_url + path))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.aclose()

    def adapt(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """The fields to send to `path` in place of `body`. Raise for what cannot be sent."""
        return body

    def model_for(self, request: Request) -> str:
        """The name to ask the server for, which may depend on the request's adapter."""
        return self.model

    def error(self, status: int, body: bytes) -> InfermuxError:
        """Our error for one of the server's."""
        return upstream_error(status, body)

    def heard(self) -> None:
        """Called for each chunk after a reply's first, even one whose call is held until whole."""

    def stats(self, chunk: bytes) -> GenerationStats | None:
        """What a reply's last chunk says of drafts and caches, if its server says anything."""
        return None

    async def get(self, path: str) -> Any:
        """The JSON at `path`, which starts at the base URL."""
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                body = await self.call("GET", self.base_url + path)
                return msgspec.json.decode(unless_a_page(body))
        except (TimeoutError, ValueError, RecursionError):
            raise EngineFailed(
                f"{self.base_url}{path} gave no JSON within {LOOKUP_TIMEOUT:.0f} s.",
                "Check that `source` is the server's OpenAI base URL, which often ends in /v1.",
            ) from None

    async def ask_for_template(self) -> None:
        """Set `chat_template` to the one that a llama-server renders, if this server is one."""
        # In its router mode, it would otherwise load the model to answer.
        query = httpx.QueryParams(model=self.model, autoload="false")
        with contextlib.suppress(InfermuxError, TimeoutError, ValueError):
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                reply = await self.call("GET", f"{self.base_url.removesuffix('/v1')}/props?{query}")
            found = msgspec.json.decode(reply, type=_Templates)
            self.chat_template = (
                found.chat_template_tool_use or found.chat_template or self.chat_template
            )

    async def call(self, method: str, url: str, json: object = None) -> bytes:
        """The reply to any other request."""
        request = httpx.Request(method, url, headers=self._headers, json=json)
        async with self._send(request) as response:
            return await _read(response)

    async def lines(
        self, url: str, json: object, relay: Mapping[str, str]
    ) -> AsyncGenerator[bytes, None]:
        """The reply to a POST, for a server that streams in a way of its own."""
        request = httpx.Request("POST", url, headers={**relay, **self._headers}, json=json)
        async with self._send(request) as response:
            rest = b""
            async for chunk in response.aiter_raw():
                *whole, rest = (rest + chunk).split(b"\n")
                if len(rest) > MAX_DOCUMENT_BYTES:
                    raise EngineFailed("The server sent a line of over 64 MiB.", "Check its log.")
                for line in filter(bytes.strip, whole):
                    yield line
            if rest.strip():
                yield rest

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        body = request_body(request, self.model_for(request))
        body |= {alias: body[name] for name, alias in self.field_aliases.items() if name in body}
        # Left out, the cap of a plain completion would be the server's default of 16.
        if request.max_tokens or request.prompt is not None:
            body["max_tokens"] = min(request.max_tokens or 2**31, self.context or 2**20)
        if self.takes_cache_salt and request.cache_salt:
            body["cache_salt"] = f"{request.cache_salt}{body.get('cache_salt') or ''}"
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

    async def embed(self, task: Embed) -> Embeddings:
        if given := [item for item in task.inputs if not isinstance(item, str)]:
            await self._check_ids(given, task)
        vectors, count, cut = [], 0, 0
        named = tasks.prompt_fields(task) if self.adds_prompts else {}
        for inputs in tasks.batches(task.inputs):
            reply, is_cut = await self._post(
                "/embeddings", task.extra | named | {"input": inputs}, task.relay
            )
            part = tasks.read_embeddings(reply, len(inputs))
            vectors += part.vectors
            count, cut = count + part.tokens, cut + is_cut
        return Embeddings(vectors, count, cut)

    async def _check_ids(self, inputs: list[tuple[int, ...]], task: Task) -> None:
        """A server that does not share its tokenizer has to judge them itself."""
        if self._markers is None:
            asked = Tokenize(texts=("",), add_special=True, relay=task.relay)
            try:
                (self._markers,) = (await Upstream.texts_to_tokens(self, asked)).ids
            except InvalidRequest:
                return
        for ids in inputs:
            check_own_ids(ids, self._markers)

    async def rerank(self, task: Rerank) -> Scores:
        found = await self._raw_scores(task)
        if not (self.scores_are_logits or self._scale_known or tasks.are_logits(found)):
            # Logits may all lie between 0 and 1, but those of a plain match and miss do not.
            sample = structs.replace(tasks.MATCH_AND_MISS, relay=task.relay)
            self.scores_are_logits |= tasks.are_logits(await self._raw_scores(sample))
            self._scale_known = True
        self.scores_are_logits |= tasks.are_logits(found)
        if self.scores_are_logits:
            return Scores(list(map(tasks.sigmoid, found.scores)), found.tokens, found.truncated)
        return found

    async def _raw_scores(self, task: Rerank) -> Scores:
        scores, count, cut = [], 0, 0
        for documents in tasks.batches(task.documents):
            fields = {"query": task.query, "documents": documents, "top_n": len(documents)}
            reply, is_cut = await self._post("/rerank", task.extra | fields, task.relay)
            part = tasks.read_scores(reply, len(documents))
            scores += part.scores
            count, cut = count + part.tokens, cut + is_cut
        return Scores(scores, count, cut)

    async def transcribe(self, task: Transcribe) -> Transcript:
        path = "/audio/translations" if isinstance(task, Translate) else "/audio/transcriptions"
        request = httpx.Request(
            "POST",
            self.base_url + path,
            headers=task.relay | self._headers,
            data=self.adapt(path, {"model": self.model} | tasks.audio_fields(task)),
            files={"file": ("audio.wav", task.audio.data, task.audio.mime)},
        )
        async with self._send(request) as response:
            return tasks.read_transcript(unless_a_page(await _read(response)), task)

    async def translate(self, task: Translate) -> Transcript:
        return await self.transcribe(task)

    async def voices(self) -> Any:
        """The server's own list, in its own shape."""
        return await self.get(f"/audio/voices?{httpx.QueryParams(model=self.model)}")

    async def speak(self, task: Speak) -> Speech:
        return Speech(b"".join([piece.data async for piece in self.speak_stream(task)]))

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        fields = {"model": self.model} | tasks.speech_fields(task)
        async with self._send(self._json_request("/audio/speech", fields, task.relay)) as response:
            read, start = self._transport.next_bytes(response), b""
            while len(start) < len(b"RIFF") and (more := await read()):
                start += more
            if not start:
                raise EngineFailed("The server sent no sound.", "Check its log.")
            if unless_a_page(start).startswith(b"RIFF") and task.format != "wav":
                # Some servers have only the one format.
                yield await asyncio.to_thread(wav_as, start + await _read(response), task.format)
                return
            while start:
                self.heard()
                yield Speech(start)
                start = await read()

    async def generate_image(self, task: GenerateImage) -> Images:
        found: list[bytes] = []
        while len(found) < task.count:
            fields = tasks.image_fields(task, len(found))
            reply, _ = await self._post("/images/generations", fields, task.relay)
            found += await asyncio.to_thread(tasks.read_images, reply)
            self.heard()
        return Images(found[: task.count])

    async def texts_to_tokens(self, task: Tokenize) -> Tokenized:
        found = []
        for index in range(len(task.texts)):
            reply = await self._ask_tokenizer(
                "/tokenize", tokens.tokenize_fields(task, index), task
            )
            found.append(tokens.read_tokens(reply, task))
        return Tokenized([ids for ids, _ in found], [pieces for _, pieces in found])

    async def tokens_to_text(self, task: Detokenize) -> str:
        try:
            reply = await self._ask_tokenizer("/detokenize", {"tokens": task.tokens}, task)
        except EngineFailed as error:
            if isinstance(error.__cause__, httpx.HTTPError):
                raise
            # llama-server answers 500 to an id that it does not have.
            raise InvalidRequest(error.cause, "Check the ids.", param="tokens") from None
        return tokens.read_text(reply)

    async def _ask_tokenizer(self, path: str, fields: dict[str, Any], task: Task) -> bytes:
        url, body = self.base_url.removesuffix("/v1") + path, {"model": self.model} | fields
        request = httpx.Request("POST", url, headers=task.relay | self._headers, json=body)
        try:
            async with self._send(request) as response:
                return await _read(response)
        except InvalidModel:
            raise tokens.no_tokenizer() from None

    async def _post(
        self, path: str, fields: dict[str, Any], relay: Mapping[str, str]
    ) -> tuple[bytes, bool]:
        """The reply, and whether another infermux says that it cut an input."""
        request = self._json_request(path, {"model": self.model} | fields, relay)
        async with self._send(request) as response:
            is_cut = "end_of_input" in response.headers.get(LEFT_OUT_HEADER, "")
            return unless_a_page(await _read(response)), is_cut

    def _json_request(
        self, path: str, fields: dict[str, Any], relay: Mapping[str, str]
    ) -> httpx.Request:
        headers = {**relay, **self._headers, "content-type": "application/json"}
        body = httpx.ByteStream(msgspec.json.encode(self.adapt(path, fields)))
        # Given a stream, it skips working out headers that the transport adds anyway.
        return httpx.Request("POST", self._url(path), headers=headers, stream=body)

    async def _stream(
        self, request: Request, fields: dict[str, Any]
    ) -> AsyncGenerator[Event, None]:
        path = "/chat/completions" if request.prompt is None else "/completions"
        reader, reply, started = EventReader(), ReplyReader(request, self.error), False
        async with self._send(self._json_request(path, fields, request.relay)) as response:
            read, chunk, last = self._transport.next_bytes(response), b"more", b""
            opening, done = b"", False
            while chunk and not done:
                chunk = await read()
                opening = opening or unless_a_page(chunk)
                for data in reader.feed(chunk) if chunk else reader.finish():
                    if data in (b"[DONE]", b""):
                        done |= bool(data)
                        continue
                    # A server may answer 200 and then refuse the prompt in its first chunk.
                    events = reply.feed(last := data)
                    if not started:
                        started = True
                        listed = response.headers.get(LEFT_OUT_HEADER, "").replace(",", " ")
                        yield Started(left_out=tuple(listed.split()))
                    else:
                        self.heard()
                    for event in events:
                        yield event
            await self._transport.finish(response)
        for event in reply.finish(self.stats(last)):
            yield event

    @contextlib.asynccontextmanager
    async def _send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        try:
            response = await self._transport.handle_async_request(request)
            async with contextlib.aclosing(response):
                if response.status_code != 200:
                    refusal = self.error(response.status_code, await _read(response))
                    if refusal.status == 429:
                        # Codex gives up on a 429 that has none.
                        refusal.headers = {"retry-after": response.headers.get("retry-after", "2")}
                    raise refusal
                yield response
        except httpx.HTTPError as error:
            raise EngineFailed(
                f"The connection to {self.base_url} failed ({error}).",
                "Check that the server is running and can be reached.",
            ) from error


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            raise EngineFailed("The server sent a document of over 64 MiB.", "Check its log.")
    return bytes(body)
