"""Muse and Inkling: a reply is a sequence of messages, each a thought, a text or a call."""

from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.calls import read_name
from infermux.prompting.parsing.frames import (
    EnvelopeBody,
    NamedBody,
    read_markup,
    require_markup,
    tagged_arguments,
)
from infermux.prompting.parsing.reply import ParsedCall, ParsedReply, ThoughtSink
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax


class _MessageSequence(ToolSyntax):
    """`openers[0]` begins a message. A message with no thought or text header is a call."""

    thoughts: ClassVar[Mapping[str, str]] = {}
    # Empty, because `opening` and `begin_answer` close any open message.
    thought_end = ""
    thought_header: str
    # The first header is the final answer's, and the last is for text ahead of a call.
    text_headers: tuple[str, ...]
    message_end: str

    def turn_so_far(self) -> str:
        last = self.prompt[max(0, self.prompt.rfind(self.openers[0])) :]
        closed = any(end in last for end in (self.message_end, *self.stops))
        return last if last.startswith(self.openers[0]) and not closed else ""

    def read(self, s: Scanner, reply: ParsedReply) -> Read[None]:
        while not (yield from s.exhausted()):
            start = s.offset
            opened = yield from s.accept(*self.openers)
            yield from s.space()
            header = yield from s.take(*map(str.strip, (self.thought_header, *self.text_headers)))
            if not (header or (yield from self.over(s))):
                yield from self._read_call(s, reply, start)
            elif not (header or opened):
                reply.answer.write(s.since(start))
            reply.thinking = header == self.thought_header.strip()
            sink = ThoughtSink(reply) if reply.thinking else reply.answer
            if (yield from s.until(self.message_end, *self.stops, sink=sink.write)):
                reply.thinking = False

    def _read_call(self, s: Scanner, reply: ParsedReply, start: int) -> Read[None]:
        try:
            if not self.tools:
                raise Malformed
            # A text message that the prompt began has no header here either, and is not a call.
            reply.call_start = None if self._prompt_began_text() else start
            reply.add_calls(self.resolved((yield from self.read_calls(s, ""))), start)
        except Malformed:
            reply.answer.write(s.since(start))
        reply.call_start = None

    def _prompt_began_text(self) -> bool:
        return any(header in self.turn_so_far() for header in self.text_headers)

    def new_message(self, after: str) -> str:
        written, start = self.turn_so_far() + after, self.openers[0]
        if written.endswith(start):
            return ""
        closed = not written or written.endswith((self.message_end, *self.stops))
        return start if closed else self.message_end + start

    def begin_answer(self, after: str) -> str:
        return self.new_message(after) + self.text_headers[0]

    def preamble(self, text: str) -> str:
        return self.openers[0] + self.text_headers[-1] + text + self.message_end


_CALLS, _INVOKE = "<atem:function_calls>", '<atem:invoke name="'
_CALL_END = "</atem:invoke>\n</atem:function_calls>"
_ATEM = NamedBody('">\n', tagged_arguments('<atem:parameter name="', '">', "</atem:parameter>"))


class Muse(_MessageSequence):
    name = "muse"
    signs = ((_CALLS,),)
    openers = ("<|start|>assistant",)
    thought_header = " to=self<|message|>"
    text_headers = (" to=user<|message|>", " to=commentary<|message|>")
    message_end = "<|eom|>"
    inner = ("<|message|>", message_end, _CALLS, "</atem:parameter>", *_CALL_END.split())
    stops = ("<|eot|>",)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        yield from s.expect("to=")
        yield from read_name(s)
        yield from require_markup(s, f"<|message|>{_CALLS}{_INVOKE}")
        calls: list[ParsedCall] = []
        offset = None
        while not calls or (yield from s.accept(_INVOKE)):
            call = _ATEM.read(s, self.schema, lambda: self._read_call_end(s))
            calls.append((yield from call)._replace(offset=offset))
            offset = s.offset
        yield from self.require_close(s, "</atem:function_calls>")
        return calls

    def _read_call_end(self, s: Scanner) -> Read[bool]:
        return (yield from read_markup(s, "</atem:invoke>")) or (yield from s.exhausted())

    def opening(self, name: str | None, after: str) -> str:
        if after.rstrip().endswith("</atem:invoke>"):
            return f"\n{_INVOKE}{_ATEM.opening(name)}"
        rest = f"{name}<|message|>{_CALLS}\n{_INVOKE}{_ATEM.opening(name)}" if name else ""
        return f"{self.new_message(after)} to={rest}"

    def closing(self) -> str:
        return "\n" + _CALL_END


_INVOKE_JSON = "<|content_invoke_tool_json|>"
_ENVELOPE = EnvelopeBody(("name", "args"), '{"name":"', '","args":')


class Inkling(_MessageSequence):
    name = "inkling"
    signs = ((r"<\|content_invoke_tool_json\|>",),)
    openers = ("<|message_model|>",)
    thought_header = "<|content_thinking|>"
    text_headers = ("<|content_text|>",)
    message_end = "<|end_message|>"
    inner = (thought_header, *text_headers, message_end, _INVOKE_JSON)
    stops = ("<|content_model_end_sampling|>",)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        def finish() -> Read[bool]:
            return bool((yield from s.peek(self.message_end)) or (yield from self.close(s)))

        if not (yield from s.take(_INVOKE_JSON)):
            yield from read_name(s)
            yield from s.expect(_INVOKE_JSON)
        return [(yield from _ENVELOPE.read(s, self.schema, finish))]

    def opening(self, name: str | None, after: str) -> str:
        rest = name + _INVOKE_JSON + _ENVELOPE.opening(name) if name else ""
        return self.new_message(after) + rest

    def closing(self) -> str:
        return "}"
