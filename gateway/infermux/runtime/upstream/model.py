"""A model behind any OpenAI-style server, whether the gateway started that server or not."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import httpx
import msgspec
from msgspec import structs

from infermux.core.errors import (
    ContextLengthExceeded,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
)
from infermux.core.events import Event, GenerationStats, Started
from infermux.core.extras import THINKING_BUDGET_FIELDS
from infermux.core.model import Model, ServerAddress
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
from infermux.core.thinking import thinking_limit
from infermux.media.speech import wav_as
from infermux.runtime.encoders import check_own_ids
from infermux.runtime.upstream import tasks, tokens
from infermux.runtime.upstream.reading import read_body, read_lines, refuse_html, safe_header
from infermux.runtime.upstream.reply import ReplyReader, upstream_error
from infermux.runtime.upstream.request import llama_server_budget, request_body
from infermux.runtime.upstream.sse import EventReader

LOOKUP_SECONDS = 15.0
# How long to wait for a stream's end after `[DONE]`, so that its connection can be reused.
_DRAIN_SECONDS = 0.5
# A server that compresses a stream holds its chunks back.
_HEADERS = {"user-agent": "infermux", "accept": "*/*", "accept-encoding": "identity"}


class _Templates(msgspec.Struct):
    chat_template: str = ""
    chat_template_tool_use: str = ""


class Upstream(Model):
    """A model behind `base_url`, or behind its path on a Unix `socket`.

    Use it as an async context manager. `timeout` is the longest silence, in seconds, before or
    within a reply. A subclass may override `adapt` and `error` for its server's quirks.
    """

    # Whether the server's rerank scores are raw logits. If False, the first rerank finds out.
    scores_are_logits = False
    # Whether the server itself puts the prompt named by `prompt_name` before an input to embed.
    adds_prompts = False
    # Whether the server partitions its prefix cache by vLLM's `cache_salt`.
    takes_cache_salt = False
    # Fields that are sent under a second name too. A server of unknown kind gets both spellings.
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
        # At the top, this import would be a fifth of a command's or an isolated engine's start-up.
        from infermux.system.http_client import CONNECT_SECONDS, AiohttpTransport, HttpClient

        self.model = model
        # The server's context length in tokens, if it is known.
        self.context: int | None = None
        # The special tokens that the server's tokenizer puts around an input, once known.
        self._special_tokens: list[int] | None = None
        self._checked_for_logits = self._is_llama_server = False
        self.base_url = base_url.rstrip("/")
        auth = {"authorization": f"Bearer {api_key}"} if api_key else {}
        url = httpx.URL(base_url)
        self.address = ServerAddress(f"{url.scheme}://{url.netloc.decode()}", socket, auth)
        read_seconds = None if math.isinf(timeout) else timeout
        self._client = HttpClient(
            AiohttpTransport(socket_path=socket, keep_alive=True, decompress=True),
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS, read=read_seconds),
        )
        self._headers = _HEADERS | auth
        self._url = functools.cache(lambda path: httpx.URL(self.base_url + path))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    def adapt(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Return the fields to send to `path` in place of `body`. Raise for what cannot be sent."""
        return body

    def model_for(self, request: Request) -> str:
        """Return the model name to send, which may depend on the request's adapter."""
        return self.model

    def thinking_fields(self, request: Request) -> dict[str, Any] | None:
        """Return the fields that limit a reply's thinking, or None if the server has none."""
        if self._is_llama_server and request.thinking_budget is not None:
            template = self.chat_template or ""
            limit = thinking_limit(request, request.max_tokens, template)
            return llama_server_budget(request, limit, template)
        # Another server may refuse an unknown field, so it gets one only if that is forwarded.
        return None if request.extra.keys().isdisjoint(THINKING_BUDGET_FIELDS) else {}

    def error(self, status: int, body: bytes) -> InfermuxError:
        """Convert the server's error reply to one of our errors."""
        return upstream_error(status, body)

    def heard(self) -> None:
        """Called for each chunk after a reply's first, even part of a tool call with no event."""

    def stats(self, chunk: bytes) -> GenerationStats | None:
        """Read draft and cache statistics from a reply's last chunk, if the server sends any."""
        return None

    async def get(self, path: str) -> Any:
        """Fetch the JSON at `path`, which is relative to the base URL."""
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                body = await self.call("GET", self.base_url + path)
                return msgspec.json.decode(refuse_html(body))
        except (TimeoutError, ValueError, RecursionError):
            raise EngineFailed(
                f"{self.base_url}{path} gave no JSON within {LOOKUP_SECONDS:.0f} s.",
                "Check that `source` is the server's OpenAI base URL, which often ends in /v1.",
            ) from None

    async def ask_for_template(self) -> None:
        """Set `chat_template` to the one that a llama-server renders, if this server is one."""
        # In router mode, llama-server would otherwise load the model to answer.
        query = httpx.QueryParams(model=self.model, autoload="false")
        with contextlib.suppress(InfermuxError, TimeoutError, ValueError):
            async with asyncio.timeout(LOOKUP_SECONDS):
                reply = await self.call("GET", f"{self.base_url.removesuffix('/v1')}/props?{query}")
            found = msgspec.json.decode(reply, type=_Templates)
            self._is_llama_server = bool(found.chat_template)
            self.chat_template = (
                found.chat_template_tool_use or found.chat_template or self.chat_template
            )

    async def call(self, method: str, url: str, json: object = None) -> bytes:
        """Send any other request, and return the reply's body."""
        async with self._request(method, url, headers={}, json=json) as response:
            return await read_body(response.aiter_raw())

    async def lines(
        self, url: str, json: object, relay: Mapping[str, str]
    ) -> AsyncGenerator[bytes, None]:
        """POST, and yield the reply's lines. For a server that streams in a format of its own."""
        async with self._request("POST", url, headers=relay, json=json) as response:
            async for line in read_lines(response.aiter_raw()):
                yield line

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        body = request_body(request, self.model_for(request))
        body |= {alias: body[name] for name, alias in self.field_aliases.items() if name in body}
        thinking_fields = self.thinking_fields(request)
        body |= thinking_fields or {}
        # Without `max_tokens`, a plain completion would get the server's default of 16.
        if request.max_tokens or request.prompt is not None:
            body["max_tokens"] = min(request.max_tokens or 2**31, self.context or 2**20)
        if self.takes_cache_salt and request.cache_salt:
            body["cache_salt"] = f"{request.cache_salt}{body.get('cache_salt') or ''}"
        started = False
        while True:
            try:
                events = self._stream(request, body, limits_thinking=thinking_fields is not None)
                async with contextlib.aclosing(events):
                    async for event in events:
                        started = True
                        yield event
                return
            except ContextLengthExceeded as error:
                # Some servers give this error for a `max_tokens` that overflows the context too.
                if started or error.tokens or not body.get("max_tokens"):
                    raise
                body["max_tokens"] = None

    async def embed(self, task: Embed) -> Embeddings:
        if given := [item for item in task.inputs if not isinstance(item, str)]:
            await self._check_ids(given, task)
        vectors, token_count, cut = [], 0, 0
        named = tasks.prompt_fields(task) if self.adds_prompts else {}
        for inputs in tasks.batches(task.inputs):
            reply, truncated = await self._post(
                "/embeddings", task.extra | named | {"input": inputs}, task.relay
            )
            part = tasks.read_embeddings(reply, len(inputs))
            vectors += part.vectors
            token_count, cut = token_count + part.tokens, cut + truncated
        return Embeddings(vectors, token_count, cut)

    async def _check_ids(self, inputs: list[tuple[int, ...]], task: Task) -> None:
        """Check inputs that are token ids, unless the server has no /tokenize."""
        if self._special_tokens is None:
            asked = Tokenize(texts=("",), add_special=True, relay=task.relay)
            try:
                (self._special_tokens,) = (await Upstream.texts_to_tokens(self, asked)).ids
            except InvalidRequest:
                return
        for ids in inputs:
            check_own_ids(ids, self._special_tokens)

    async def rerank(self, task: Rerank) -> Scores:
        found = await self._raw_scores(task)
        if not (self.scores_are_logits or self._checked_for_logits or tasks.are_logits(found)):
            # Logits may all lie between 0 and 1 by chance, but not for a clear match and miss.
            sample = structs.replace(tasks.MATCH_AND_MISS, relay=task.relay)
            self.scores_are_logits |= tasks.are_logits(await self._raw_scores(sample))
            self._checked_for_logits = True
        self.scores_are_logits |= tasks.are_logits(found)
        if self.scores_are_logits:
            return Scores(list(map(tasks.sigmoid, found.scores)), found.tokens, found.truncated)
        return found

    async def _raw_scores(self, task: Rerank) -> Scores:
        scores, token_count, cut = [], 0, 0
        for documents in tasks.batches(task.documents):
            fields = {"query": task.query, "documents": documents, "top_n": len(documents)}
            reply, truncated = await self._post("/rerank", task.extra | fields, task.relay)
            part = tasks.read_scores(reply, len(documents))
            scores += part.scores
            token_count, cut = token_count + part.tokens, cut + truncated
        return Scores(scores, token_count, cut)

    async def transcribe(self, task: Transcribe) -> Transcript:
        path = "/audio/translations" if isinstance(task, Translate) else "/audio/transcriptions"
        async with self._request(
            "POST",
            self._url(path),
            headers=task.relay,
            data=self.adapt(path, {"model": self.model} | tasks.audio_fields(task)),
            files={"file": ("audio.wav", task.audio.data, task.audio.mime)},
        ) as response:
            return tasks.read_transcript(refuse_html(await read_body(response.aiter_raw())), task)

    async def translate(self, task: Translate) -> Transcript:
        return await self.transcribe(task)

    async def voices(self) -> Any:
        """Return the server's list of voices, unchanged."""
        return await self.get(f"/audio/voices?{httpx.QueryParams(model=self.model)}")

    async def speak(self, task: Speak) -> Speech:
        return Speech(b"".join([piece.data async for piece in self.speak_stream(task)]))

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        fields = {"model": self.model} | tasks.speech_fields(task)
        async with self._post_json("/audio/speech", fields, task.relay) as response:
            chunks, start = response.aiter_raw(), b""
            while len(start) < len(b"RIFF") and (more := await anext(chunks, b"")):
                start += more
            if not start:
                raise EngineFailed("The server sent no sound.", "Check its log.")
            if refuse_html(start).startswith(b"RIFF") and task.format != "wav":
                # Some servers have only WAV.
                yield await asyncio.to_thread(wav_as, start + await read_body(chunks), task.format)
                return
            while start:
                self.heard()
                yield Speech(start)
                start = await anext(chunks, b"")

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
        try:
            async with self._request("POST", url, headers=task.relay, json=body) as response:
                return await read_body(response.aiter_raw())
        except InvalidModel:
            raise tokens.no_tokenizer() from None

    async def _post(
        self, path: str, fields: dict[str, Any], relay: Mapping[str, str]
    ) -> tuple[bytes, bool]:
        """Return the reply, and whether the server is an infermux that truncated an input."""
        async with self._post_json(path, {"model": self.model} | fields, relay) as response:
            truncated = "end_of_input" in safe_header(response, LEFT_OUT_HEADER)
            return refuse_html(await read_body(response.aiter_raw())), truncated

    def _post_json(
        self, path: str, fields: dict[str, Any], relay: Mapping[str, str]
    ) -> contextlib.AbstractAsyncContextManager[httpx.Response]:
        headers = {**relay, "content-type": "application/json"}
        content = msgspec.json.encode(self.adapt(path, fields))
        return self._request("POST", self._url(path), headers=headers, content=content)

    async def _stream(
        self, request: Request, fields: dict[str, Any], *, limits_thinking: bool
    ) -> AsyncGenerator[Event, None]:
        path = "/chat/completions" if request.prompt is None else "/completions"
        reader, reply = EventReader(), ReplyReader(request, self.error)
        async with self._post_json(path, fields, request.relay) as response:
            chunks = response.aiter_raw()
            opening, last, done = b"", b"", False
            while not (done or reply.is_looping):
                chunk = await anext(chunks, b"")
                opening, done = opening or refuse_html(chunk), not chunk
                for data in reader.feed(chunk) if chunk else reader.finish():
                    if data in (b"[DONE]", b""):
                        done |= bool(data)
                        continue
                    # Before `Started`, as a server may answer 200 and refuse in its first chunk.
                    events = reply.feed(data)
                    if last:
                        self.heard()
                    else:
                        listed = safe_header(response, LEFT_OUT_HEADER).replace(",", " ")
                        yield Started(0, tuple(listed.split()), limits_thinking)
                    last = data
                    for event in events:
                        yield event
                    if reply.is_looping:
                        break
            with contextlib.suppress(httpx.HTTPError, TimeoutError):
                if response.extensions["has_arrived"]():
                    await anext(chunks, None)
                elif not reply.is_looping:
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        await anext(chunks, None)
        for event in reply.finish(self.stats(last)):
            yield event

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, url: httpx.URL | str, headers: Mapping[str, str], **body: Any
    ) -> AsyncIterator[httpx.Response]:
        """Yield a streamed response. Raise our errors for a failure, or for any status but 200."""
        request = self._client.build_request(
            method, url, headers={**headers, **self._headers}, **body
        )
        try:
            response = await self._client.send(request, stream=True)
            try:
                if response.status_code != 200:
                    refusal = self.error(
                        response.status_code, await read_body(response.aiter_raw())
                    )
                    if refusal.status == 429:
                        # Codex gives up on a 429 without this header.
                        refusal.headers = {
                            "retry-after": safe_header(response, "retry-after") or "2"
                        }
                    raise refusal
                yield response
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            silent = isinstance(error, httpx.ReadTimeout)
            reason = "Timeout: it was silent for `options.timeout`" if silent else error
            raise EngineFailed(
                f"The connection to {self.base_url} failed ({reason}).",
                "Check that the server is running and can be reached.",
            ) from error
