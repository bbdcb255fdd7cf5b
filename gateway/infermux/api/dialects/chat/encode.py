"""Events to OpenAI's replies and streams."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import UNSET, UnsetType

from infermux.api.dialects.chat import wire
from infermux.api.dialects.encoding import BaseWriter, join_reasoning, join_text
from infermux.api.dialects.sse import DONE, plain_event
from infermux.core.errors import AllowanceSpent, InfermuxError
from infermux.core.events import Event, Finish, Logprob, ReasoningDelta, TextDelta, ToolCall
from infermux.core.record import Record


def error_body(error: InfermuxError) -> bytes:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if isinstance(error, AllowanceSpent):
        kind = error.code
    detail = wire.ErrorDetail(kind, error.code, error.message, error.param)
    return msgspec.json.encode(wire.ErrorBody(detail))


def error_event(error: InfermuxError) -> bytes:
    return b"data: %b\n\n" % error_body(error)


class _Writer(BaseWriter, ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, record: Record, choices: int, usage: bool, logprobs: bool) -> None:
        self._record = record
        self._id = f"{self.id_prefix}-{record.id}"
        self._created = int(time.time())
        self._choices = choices
        self._stream_usage = usage
        self._logprobs = logprobs

    @abstractmethod
    def _fold(self, index: int, events: Sequence[Event]) -> wire.Choice:
        """Build one choice of an unstreamed reply from its events."""

    def whole(self, events: Sequence[Event]) -> bytes:
        grouped: list[list[Event]] = [[] for _ in range(self._choices)]
        for event in events:
            grouped[event.index].append(event)
        choices = [self._fold(index, group) for index, group in enumerate(grouped)]
        return msgspec.json.encode(self._completion(self.whole_object, choices, self._usage()))

    def end(self) -> bytes:
        if not self._stream_usage:
            return DONE
        return plain_event(self._completion(self.chunk_object, [], self._usage())) + DONE

    def error(self, error: InfermuxError) -> bytes:
        return error_event(error)

    def _chunk(self, choice: wire.Choice) -> bytes:
        return plain_event(self._completion(self.chunk_object, [choice], UNSET))

    def _completion(
        self, kind: str, choices: list[wire.Choice], usage: wire.TokenUsage | UnsetType
    ) -> wire.Completion:
        return wire.Completion(self._id, kind, self._created, self._record.model, choices, usage)

    def _usage(self) -> wire.TokenUsage:
        usage = self._record.usage
        total = usage.prompt + usage.completion
        cached = wire.CachedTokens(usage.cached)
        reasoning = wire.ReasoningTokens(usage.reasoning) if usage.reasoning else UNSET
        return wire.TokenUsage(usage.prompt, usage.completion, total, cached, reasoning)


class ChatWriter(_Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, record: Record, choices: int, usage: bool, logprobs: bool) -> None:
        super().__init__(record, choices, usage, logprobs)
        self._calls: Counter[int] = Counter()
        self._finished: set[int] = set()
        self._sent_roles = False

    def _chunk(self, choice: wire.Choice) -> bytes:
        """Send the role chunks with the first token: benchmarks time prefill by the first chunk."""
        if self._sent_roles:
            return super()._chunk(choice)
        self._sent_roles = True
        role = wire.AssistantMessage("assistant", "")
        roles = (wire.Choice(index, delta=role) for index in range(self._choices))
        return b"".join(map(super()._chunk, (*roles, choice)))

    def keep_alive(self) -> bytes:
        # Some agents count only chunks as progress, and ignore comments.
        index = min(set(range(self._choices)) - self._finished, default=0)
        return self._chunk(wire.Choice(index, delta=wire.AssistantMessage()))

    def event(self, event: Event) -> bytes:
        delta = wire.AssistantMessage()
        choice = wire.Choice(event.index, delta=delta)
        match event:
            case TextDelta():
                delta.content = event.text
                choice.logprobs = self._chat_logprobs(event.logprobs)
            case ReasoningDelta():
                delta.reasoning_content = event.text
            case ToolCall():
                delta.tool_calls = [_call(event, self._calls[event.index])]
                self._calls[event.index] += 1
            case Finish():
                _finish(choice, [event])
                self._finished.add(event.index)
            case _:
                return b""
        return self._chunk(choice)

    def _fold(self, index: int, events: Sequence[Event]) -> wire.Choice:
        whole = join_text(events)
        calls = [_call(event, UNSET) for event in events if isinstance(event, ToolCall)]
        reasoning = join_reasoning(events)
        content = whole.text or (None if calls else "")
        choice = wire.Choice(
            index,
            message=wire.AssistantMessage("assistant", content, reasoning or UNSET, calls or UNSET),
            logprobs=self._chat_logprobs(whole.logprobs),
        )
        return _finish(choice, events)

    def _chat_logprobs(self, logprobs: Iterable[Logprob]) -> wire.ChatLogprobs | None:
        return wire.ChatLogprobs(list(map(token_logprob, logprobs))) if self._logprobs else None


class TextWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, record: Record, choices: int, usage: bool, logprobs: bool) -> None:
        super().__init__(record, choices, usage, logprobs)
        # The text to put before each choice, if the client asked for its prompts back.
        self.echoes: list[str] = []
        self._offsets: Counter[int] = Counter()

    def begin(self) -> bytes:
        return b"".join(self._chunk(wire.Choice(i, text=t)) for i, t in enumerate(self.echoes))

    def event(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            return self._chunk(self._text(event.index, event))
        if isinstance(event, Finish):
            return self._chunk(_finish(wire.Choice(event.index, text=""), [event]))
        return b""

    def _fold(self, index: int, events: Sequence[Event]) -> wire.Choice:
        whole = join_text(events)
        choice = self._text(index, whole)
        choice.text = (self.echoes[index] if self.echoes else "") + whole.text
        return _finish(choice, events)

    def _text(self, index: int, delta: TextDelta) -> wire.Choice:
        if not self._logprobs:
            return wire.Choice(index, text=delta.text)
        logprobs = wire.TextLogprobs([], [], [], [])
        for item in delta.logprobs:
            logprobs.tokens.append(_token_text(item))
            logprobs.token_logprobs.append(item.logprob)
            logprobs.top_logprobs.append({_token_text(t): t.logprob for t in (*item.top, item)})
            logprobs.text_offset.append(self._offsets[index])
            # Offsets are in characters, so UTF-8 continuation bytes are not counted.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in item.token)
        return wire.Choice(index, text=delta.text, logprobs=logprobs)


def _finish(choice: wire.Choice, events: Sequence[Event]) -> wire.Choice:
    last = next(event for event in reversed(events) if isinstance(event, Finish))
    choice.finish_reason, choice.stop_reason = last.reason, last.stop_string or UNSET
    return choice


def _call(call: ToolCall, index: int | UnsetType) -> wire.OutputToolCall:
    return wire.OutputToolCall(call.id, wire.FunctionCall(call.name, call.arguments), index=index)


def _token_text(item: Logprob) -> str:
    return item.token.decode(errors="backslashreplace")


def token_logprob(item: Logprob) -> wire.TokenLogprob:
    top = [wire.TokenLogprob(_token_text(one), one.logprob, list(one.token)) for one in item.top]
    return wire.TokenLogprob(_token_text(item), item.logprob, list(item.token), top)
