"""Converting an OpenAI-style server's chunks to events, and its errors to our own."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct, structs

from infermux.core.errors import (
    ContextLengthExceeded,
    EngineFailed,
    InfermuxError,
    InvalidModel,
    InvalidRequest,
    LoopDetected,
    RateLimited,
    quote,
)
from infermux.core.events import (
    Event,
    Finish,
    FinishReason,
    GenerationStats,
    Logprob,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    Usage,
    new_call_id,
)
from infermux.core.request import ReplyProgress, Request
from infermux.runtime.repetition import LoopDetector


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Block(Struct):
    """Mistral's models stream their text and their reasoning as a list of blocks."""

    text: str = ""
    thinking: "str | list[_Block]" = ""


class _Delta(Struct):
    content: str | list[_Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Token(Struct):
    token: str = ""
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["_Token"] | None = None


class _Logprobs(Struct):
    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Call(Struct):
    id: str | None
    name: str
    arguments: list[str]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}
_ABORTED = ("error", "abort")
_LOG_OF_ZERO = -9999.0  # OpenAI's stand-in for minus infinity


class ReplyReader:
    """Reads the chunks of one streamed reply."""

    def __init__(self, request: Request, error: Callable[[int, bytes], InfermuxError]) -> None:
        self._top_logprobs = request.logprobs
        self._stops = request.stop
        self._progress = request.progress or ReplyProgress()
        self._error = error
        self._stop_string: str | None = None
        self._calls: list[_Call] = []
        self._open_calls: dict[int | None, _Call] = {}
        self._reason: str | None = None
        self._usage = Usage()
        self._any_text = self._any_logprobs = False
        # A call gives no event until it is whole, so a loop inside one can be seen only here.
        self._loops = LoopDetector(request)
        self._num_chunks = 0
        self.is_looping = False

    def feed(self, data: bytes) -> list[Event]:
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError) as error:
            raise EngineFailed(
                f"The server sent a chunk that is not an OpenAI-style one ({error}).",
                "Check that `source` is its OpenAI base URL.",
            ) from None
        if chunk.error:
            code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
            raise self._error(code if isinstance(code, int) else 500, data)
        if usage := chunk.usage:
            details = usage.prompt_tokens_details or _Details()
            reasoning_tokens = (usage.completion_tokens_details or _Details()).reasoning_tokens
            counts = (
                usage.prompt_tokens,
                usage.completion_tokens,
                details.cached_tokens,
                reasoning_tokens,
            )
            self._usage = Usage(*(max(count or 0, 0) for count in counts))
        events: list[Event] = []
        self._num_chunks += 1
        for choice in chunk.choices or ():
            self._reason = choice.finish_reason or self._reason
            if choice.stop_reason in self._stops:
                self._stop_string = choice.stop_reason
            text = choice.text
            if delta := choice.delta:
                content, reasoning = delta.content or delta.refusal, delta.reasoning_content
                if isinstance(content, list):
                    reasoning = "".join(_text_of(block.thinking) for block in content)
                text = _text_of(content or "")
                if reasoning := reasoning or delta.reasoning:
                    self._count(reasoning)
                    events.append(ReasoningDelta(reasoning))
                for call in delta.tool_calls or ():
                    self._add_to_call(call)
            logprobs = self._logprobs(choice.logprobs) if choice.logprobs else ()
            if text or logprobs:
                self._any_text = True
                self._count(text or "")
                self._watch_for_loop(text or "")
                events.append(TextDelta(text or "", logprobs))
        return events

    def finish(self, stats: GenerationStats | None = None) -> list[Event]:
        if self.is_looping:
            self._reason, self._usage = "length", Usage(completion=self._num_chunks)
        if self._reason is None or self._reason in _ABORTED:
            raise EngineFailed("The server ended its reply early.", "Check its log, and retry.")
        if self._top_logprobs is not None and self._any_text and not self._any_logprobs:
            raise InvalidRequest(
                "This model's server returns no logprobs.", "Leave them out.", param="logprobs"
            )
        reason = _REASONS.get(self._reason, "stop")
        if reason == "length" and self._calls and not _is_json("".join(self._calls[-1].arguments)):
            self._calls.pop()
        events: list[Event] = []
        used: set[str] = set()
        for call in self._calls:
            call_id = call.id if call.id and call.id not in used else new_call_id()
            used.add(call_id)
            events.append(ToolCall(call_id, call.name, "".join(call.arguments) or "{}"))
        if events and reason == "stop":
            reason = "tool_calls"
        finish = Finish(reason, self._usage, self._stop_string, shortcuts=stats)
        return [*events, structs.replace(finish, loop="ended") if self.is_looping else finish]

    def _count(self, text: str) -> None:
        self._progress.tokens += 1
        self._progress.characters += len(text)

    def _watch_for_loop(self, text: str) -> None:
        self.is_looping |= self._loops.feed(text) is not None

    def _add_to_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._open_calls.get(delta.index)
        # Some servers give every call index 0, so a new name with a new id is a new call too.
        repeated = call is not None and delta.id is not None and delta.id == call.id
        if call is None or (function.name and call.name and not repeated):
            call = self._open_calls[delta.index] = _Call(delta.id, "", [])
            self._calls.append(call)
        call.name = call.name or function.name or ""
        if isinstance(function.arguments, dict):
            call.arguments.append(msgspec.json.encode(function.arguments).decode())
            self._count(call.arguments[-1])
        elif function.arguments:
            call.arguments.append(function.arguments)
            self._count(function.arguments)
            self._watch_for_loop(function.arguments)

    def _logprobs(self, given: _Logprobs) -> tuple[Logprob, ...]:
        if self._top_logprobs is None:
            return ()
        tokens = given.content or []
        if given.tokens and given.token_logprobs:
            alternatives = given.top_logprobs or [None] * len(given.tokens)
            tokens = [
                _Token(token, logprob, None, [_Token(*pair) for pair in (top or {}).items()])
                for token, logprob, top in zip(
                    given.tokens, given.token_logprobs, alternatives, strict=False
                )
            ]
        self._any_logprobs |= bool(tokens)
        return tuple(_logprob(token, self._top_logprobs) for token in tokens)


def _text_of(content: str | list[_Block]) -> str:
    return content if isinstance(content, str) else "".join(block.text for block in content)


def _logprob(token: _Token, top: int) -> Logprob:
    return Logprob(
        bytes(value & 0xFF for value in token.raw) if token.raw else token.token.encode(),
        _LOG_OF_ZERO if token.logprob is None else token.logprob,
        tuple(_logprob(alternative, 0) for alternative in (token.top_logprobs or ())[:top]),
    )


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


_CONTEXT_OVERFLOW = re.compile(
    r"context.length.exceeded|maximum context length|exceeds? (the )?(available |model )?"
    r"(max(imum)? )?(context|length)|prompt is too long|tokens\) is too large to process"
    r"|loaded with (a )?context length of only|greater than the context length"
    r"|input (length|prompt) exceeds|exceeds (model max|the maximum prompt) length",
    re.IGNORECASE,
)
_CONTEXT_TOKENS = re.compile(
    r"(?:context length (?:is|of only)|context size \(|max length:?) ?(\d{1,12})"
)
_PROMPT_TOKENS = re.compile(
    r"(?:too long:|request \(|request has|prompt contains(?: at least)?|resulted in|prompt tokens:"
    r"|keep the first)"
    r" ?(\d{1,12})"
)


def upstream_error(status: int, body: bytes) -> InfermuxError:
    """Convert a server's error to ours: a 5xx if a retry may help, and otherwise a 4xx."""
    message = error_message(body)
    if f'"code":"{LoopDetected.code}"'.encode() in body:
        return LoopDetected("The model's server leads back here.", "Correct one `source`.")
    if _CONTEXT_OVERFLOW.search(message):
        window, prompt = _CONTEXT_TOKENS.search(message), _PROMPT_TOKENS.search(message)
        if window and prompt and int(prompt[1]) >= int(window[1]):
            return ContextLengthExceeded.of(int(prompt[1]), int(window[1]))
        return ContextLengthExceeded(
            f"prompt is too long: the server said {quote(message, 500)}",
            "It exceeds this model's maximum context length (context_length_exceeded).",
        )
    if status in (401, 403):
        # The server's message is left out, since it may quote the key.
        return InvalidModel(
            f"The model's server refused the gateway's key (HTTP {status}).",
            "Set `options.api_key` for this model.",
        )
    cause = f"The model's server answered HTTP {status}: {quote(message, 500)}"
    if status in (404, 405) or 300 <= status < 400:
        return InvalidModel(cause, "Check the model's `source` and `options.model`.")
    if status == 429:
        limited = RateLimited(cause, "Retry later.")
        # A paid API's message names the account.
        limited.public_cause = "The model's server has had too many requests. Retry later."
        limited.is_lasting = b"insufficient_quota" in body
        return limited
    if 400 <= status < 500 and status not in (408, 409):
        refusal = InvalidRequest(cause)
        if status not in (400, 413, 415, 422):
            # These statuses concern the gateway's account on the server, not this request.
            refusal.public_cause = f"The model's server refused the request (HTTP {status})."
        return refusal
    return EngineFailed(cause, "Check its log, and retry.")


def error_message(body: bytes) -> str:
    """Return the message in a server's JSON error, or else the whole body as text."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = None
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return found if isinstance(found, str) else body.decode(errors="replace")
