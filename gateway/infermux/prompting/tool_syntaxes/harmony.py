"""gpt-oss: a reply is a sequence of messages, each with a header that gives its channel."""

from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.calls import NAME, read_object
from infermux.prompting.parsing.reply import ParsedCall, ParsedReply, TextSink, ThoughtSink
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ASSISTANT = f"{_START}assistant"


class Harmony(ToolSyntax):
    name = "gpt-oss"
    signs = ((r"<\|channel\|>", r"<\|message\|>"),)
    thoughts: ClassVar[Mapping[str, str]] = {}
    # Empty, because `opening` and `begin_answer` close any open message, whatever its channel.
    thought_end = ""
    openers = (_START,)
    inner = (_CHANNEL, _MESSAGE, _END, "<|constrain|>")
    stops = ("<|call|>", "<|return|>")

    def turn_so_far(self) -> str:
        last = self.prompt[max(0, self.prompt.rfind(_START)) :]
        return last.removeprefix(_ASSISTANT) if last.startswith(_ASSISTANT) else ""

    def read(self, s: Scanner, reply: ParsedReply) -> Read[None]:
        first = ""
        while first or not (yield from s.exhausted()):
            start = s.offset - len(first)
            if not first:
                blank = yield from s.space()
                if not (first := (yield from s.take(_START, _CHANNEL, "to="))):
                    reply.answer.write(blank)
                    first = yield from self._read_body(s, reply, reply.answer)
                    continue
            first = yield from self._read_message(s, reply, start, first)

    def _read_message(self, s: Scanner, reply: ParsedReply, start: int, first: str) -> Read[str]:
        try:
            header = yield from self._read_header(s, reply, start, first)
            if "to=" in header:
                if not self.tools or header.get(_START, "assistant") != "assistant":
                    raise Malformed
                arguments = yield from read_object(s)
                yield from self.require_close(s, _END, *self.stops)
                call = ParsedCall(header["to="].removeprefix("functions."), arguments)
                reply.add_calls(self.resolved([call]), start)
                return ""
        except Malformed:
            header = {}
            if reply.truncated:
                yield from s.until()
                return ""
            reply.answer.write(s.since(start))
        finally:
            reply.call_start = None
        reply.thinking = header.get(_CHANNEL) == "analysis"
        sink = ThoughtSink(reply) if reply.thinking else reply.answer
        return (yield from self._read_body(s, reply, sink))

    def _read_header(
        self, s: Scanner, reply: ParsedReply, start: int, key: str
    ) -> Read[dict[str, str]]:
        header: dict[str, str] = {}
        while key != _MESSAGE:
            if key == "to=" and self.tools:
                reply.call_start = start
            yield from s.space()
            header[key] = yield from s.run(NAME)
            if key == "to=" and not header[key].removeprefix("functions."):
                raise Malformed
            yield from s.accept("json", "code")
            key = yield from s.expect(_CHANNEL, "to=", "<|constrain|>", _MESSAGE)
        return header

    def _read_body(self, s: Scanner, reply: ParsedReply, sink: TextSink) -> Read[str]:
        """Read a message's text. If the next header's first marker ends it, return that marker."""
        marker = yield from s.until(_END, _START, _CHANNEL, *self.stops, sink=sink.write)
        if marker:
            reply.thinking = False
        return marker if marker in (_START, _CHANNEL) else ""

    def new_message(self, after: str) -> str:
        written = self.turn_so_far() + after
        if not written or written.endswith(_ASSISTANT):
            return ""
        return _ASSISTANT if written.endswith((_END, *self.stops)) else _END + _ASSISTANT

    def begin_answer(self, after: str) -> str:
        return f"{self.new_message(after)}{_CHANNEL}final{_MESSAGE}"

    def opening(self, name: str | None, after: str) -> str:
        lead = self.new_message(after)
        rest = f"{name} <|constrain|>json{_MESSAGE}" if name else ""
        return f"{lead}{_CHANNEL}commentary to=functions.{rest}"

    def closing(self) -> str:
        return "<|call|>"

    def preamble(self, text: str) -> str:
        return f"{_ASSISTANT}{_CHANNEL}commentary{_MESSAGE}{text}{_END}"
