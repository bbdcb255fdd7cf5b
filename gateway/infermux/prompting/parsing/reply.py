"""Collects the events of one reply as it is parsed, and trims white space around markup."""

from collections.abc import Callable
from typing import NamedTuple

from infermux.core.events import Event, ReasoningDelta, TextDelta, ToolCall, new_call_id

_BLANK = " \t\r\n"


class ParsedCall(NamedTuple):
    name: str
    arguments: str
    # The offset at which the call began, if it follows another inside the same markup.
    offset: int | None = None


class BrokenCall(NamedTuple):
    """Markup that began as a call to a known tool and could not be read, so that it became text."""

    name: str
    offset: int
    text: Event


class TextSink:
    """Emits answer or reasoning text, holding back trailing white space in case markup follows."""

    def __init__(self, emit: Callable[[str], None], blank: str, trim: bool) -> None:
        self._emit = emit
        self._blank = blank
        self._trim = trim
        self.restart()

    def restart(self) -> None:
        self._held: list[str] = []
        self._begun = False
        self.after_call = False

    def write(self, text: str) -> None:
        body = text.rstrip(self._blank)
        rest = text[len(body) :]
        if body:
            if self._held:
                body = "".join(self._held) + body
                self._held.clear()
            if not self._begun and (self._trim or self.after_call):
                body = body.lstrip(self._blank)
            self._begun, self.after_call = True, False
            self._emit(body)
        if rest:
            self._held.append(rest)

    def close(self) -> None:
        if self._held and not (self._trim or self.after_call):
            self._emit("".join(self._held))
        self._held.clear()


class ParsedReply:
    def __init__(self, has_tools: bool) -> None:
        self.events: list[Event] = []
        self.call_offsets: list[int] = []
        # Only the first is kept.
        self.broken_call: BrokenCall | None = None
        self.thinking = False
        self.truncated = False
        # The offset of the markup that is being read as a call.
        self.call_start: int | None = None
        # True while a thought is in, or just past, a call that will count if the reply ends there.
        self.calls_in_thought = False
        self.answer = TextSink(self._text, _BLANK if has_tools else "", trim=False)

    def add_calls(self, calls: list[ParsedCall], start: int) -> None:
        for call in calls:
            self.events.append(ToolCall(new_call_id(), call.name, call.arguments))
            self.call_offsets.append(max(0, start if call.offset is None else call.offset))
        self.answer.after_call = True

    def add_broken_call(self, name: str, start: int) -> None:
        """Note that the text which was just written is a broken call."""
        if start >= 0 and not self.broken_call:
            self.broken_call = BrokenCall(name, start, self.events[-1])

    def discard_output(self) -> None:
        """Discard the output that came from reading the end of the prompt."""
        self.events.clear()
        self.call_offsets.clear()
        self.answer.restart()

    def _text(self, text: str) -> None:
        self.events.append(TextDelta(text))


class ThoughtSink(TextSink):
    """Emits reasoning. A call inside it is tentative, and counts only if the reply ends there."""

    def __init__(self, reply: ParsedReply) -> None:
        super().__init__(lambda text: reply.events.append(ReasoningDelta(text)), "\n", trim=True)
        self._reply = reply
        self._tentative: list[tuple[list[ParsedCall], int]] = []
        self._markup: list[str] = []

    def add_tentative_calls(self, calls: list[ParsedCall], start: int, markup: str) -> None:
        self._tentative.append((calls, start))
        self.add_tentative_markup(markup)

    def add_tentative_markup(self, markup: str) -> None:
        self._markup.append(markup)
        self.after_call = True

    def write(self, text: str) -> None:
        if not self._tentative:
            super().write(text)
        elif text.strip(_BLANK):
            self._emit_calls_as_text()
            super().write(text)
        else:
            self._markup.append(text)

    def end(self, closed: bool) -> None:
        if closed or self._reply.truncated:
            self._emit_calls_as_text()
        for calls, start in self._tentative:
            self._reply.add_calls(calls, start)

    def _emit_calls_as_text(self) -> None:
        super().write("".join(self._markup))
        self._markup.clear()
        self._tentative.clear()
        self._reply.calls_in_thought = False
