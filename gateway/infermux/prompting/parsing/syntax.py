"""The base of every tool syntax: a reply is text, with reasoning and calls between markers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from infermux.core.request import Tool
from infermux.prompting.parsing.arguments import SchemaView
from infermux.prompting.parsing.calls import read_envelopes, spellings
from infermux.prompting.parsing.reply import ParsedCall, ParsedReply, TextSink, ThoughtSink
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner

_NEWLINES = re.compile(r"\n*")
_TAG = re.compile(r"<[^<>\s=\"]{1,40}>|\[/?[A-Z_]{3,24}\]")
# How many characters at the prompt's end are searched for an open thought or call.
_PROMPT_TAIL_LENGTH = 4096
# A call whose opening marker was left out may begin here, in the middle of a reply.
JSON_LINE = "\n{"
# The words that a call's markup may have before the tool's name.
_BEFORE_NAME = frozenset({"name", "call", "function", "invoke", "type"})
_WORD = re.compile(r"\w(?:[\w.-]*\w)?")


class ToolSyntax:
    """How a family of models writes a reply. The base class parses reasoning, and no calls."""

    # What a variant's `parser` is set to.
    name = ""
    # Rows of regular expressions. A template is in this syntax if it matches all those of one row.
    signs: tuple[tuple[str, ...], ...] = ()
    # True if a call's id holds its tool's name and a count, as in "functions.read:0".
    counts_calls = False
    # True if the templates may render no past calls, but do render tools and their results. Past
    # calls are then written into the message's text.
    calls_in_text = False
    # The marker that opens a thought (a block of reasoning), and the one that closes it.
    thoughts: ClassVar[Mapping[str, str]] = {"<think>": "</think>"}
    # If False, a thought can only begin the reply. A later tag is the model talking about it.
    thinks_anywhere = False
    # A word that follows a thought's opening marker, and is skipped.
    thought_label = ""
    # What the gateway writes to close a thought.
    thought_end = "\n</think>\n\n"
    # Markers that begin a call.
    openers: tuple[str, ...] = ()
    # Ordinary text that may begin a call, at the start of a reply.
    bare: tuple[str, ...] = ()
    # How a reply may begin if the whole of it is a call in JSON, with no marker.
    unmarked: tuple[str, ...] = ("{", "[", "```")
    # The marker that closes a call in JSON. It shows a call whose opening marker was left out.
    json_closer = ""
    # Markers that close a group of calls.
    trailers: tuple[str, ...] = ()
    # Markers that are dropped from the answer, wherever they stand.
    noise: tuple[str, ...] = ()
    # The other markers of calls and results, which a user's text must not spell.
    inner: tuple[str, ...] = ()
    # Markers that end the model's turn, and that the engine is given as stop strings.
    stops: tuple[str, ...] = ()
    # The text of end-of-turn tokens, which is dropped from the end of a reply.
    ends: tuple[str, ...] = ()

    def __init__(self, tools: Iterable[Tool] = (), prompt: str = "", template: str = "") -> None:
        self.tools = {tool.name: tool.parameters for tool in tools}
        self.prompt = prompt
        self._template = template

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        """Read what follows `opener`, or raise `Malformed`."""
        raise NotImplementedError

    def opening(self, name: str | None, after: str) -> str:
        """Return what follows `after` up to a call's arguments, or with no name, up to the name."""
        return ""

    def closing(self) -> str:
        """Return what follows the arguments of a single call."""
        return ""

    def end_thought(self) -> str:
        return self.thought_end

    def new_message(self, after: str) -> str:
        """Return what ends `after` and begins another message, if a reply is made of several."""
        return ""

    def begin_answer(self, after: str) -> str:
        """Return what follows `after`, where no thought is open, up to the answer's text."""
        return ""

    def preamble(self, text: str) -> str:
        """Return `text` as the model would write it ahead of a call."""
        return text

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self.opening(name, "") + json.dumps(arguments, ensure_ascii=False) + self.closing()

    def write_all(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        return "\n".join(self.write(*call) for call in calls)

    def markers(self) -> frozenset[str]:
        thoughts = (*self.thoughts, *self.thoughts.values())
        return frozenset(
            (*thoughts, *self.openers, *self.trailers, *self.noise, *self.inner, *self.stops)
        )

    def shows(self, pattern: str) -> bool:
        """Whether the template, or else the prompt, matches a sign of one version of the syntax."""
        return re.search(pattern, self._template or self.prompt) is not None

    def schema(self, name: str) -> SchemaView:
        return SchemaView(self.tools.get(self.tool_named(name)))

    def tool_named(self, name: str) -> str:
        """Return the tool that `name` means. Models add a namespace, as in "functions.read"."""
        matches = [tool for tool in self.tools if name.endswith((f".{tool}", f":{tool}"))]
        return matches[0] if len(matches) == 1 and name not in self.tools else name

    def resolved(self, calls: list[ParsedCall]) -> list[ParsedCall]:
        return [call._replace(name=self.tool_named(call.name)) for call in calls]

    def turn_so_far(self) -> str:
        """Return the end of the prompt that may be the start of the reply."""
        tail, markers = self.prompt[-_PROMPT_TAIL_LENGTH:], self.markers()
        for end in self.ends:
            tail = tail.rpartition(end)[2]
        for tag in reversed(list(_TAG.finditer(tail))):
            if tag[0] in self.stops or not any(tag[0] in marker for marker in markers):
                tail = tail[tag.end() :]
                break
        for opener, closer in self.thoughts.items():
            at = tail.rfind(opener)
            if at > tail.rfind(closer):
                return tail[at:]
        return tail

    def read(self, s: Scanner, reply: ParsedReply) -> Read[None]:
        blank = yield from s.space()
        first = yield from s.take(*self.thoughts, *self.thoughts.values())
        if first in self.thoughts:
            yield from self._read_thought(s, reply, first)
            # SmolLM3 sometimes closes a thought twice, or opens another and answers inside it.
            reopened = () if self.thinks_anywhere else (first,)
            if (yield from s.take(self.thoughts[first], *reopened)):
                yield from s.run(_NEWLINES)
        elif first:
            yield from s.run(_NEWLINES)
        else:
            reply.answer.write(blank)
        if self.tools and (opener := (yield from self._bare_opener(s))):
            yield from self._try_calls(s, reply, reply.answer, opener)
        yield from self._read_text(s, reply, reply.answer)

    def _bare_opener(self, s: Scanner) -> Read[str]:
        if opener := (yield from s.take(*self.bare)):
            return opener
        marked = yield from s.peek(*self.openers, *self.thoughts, *self.noise, *self.ends)
        # Negative offsets are in the prompt, which may end with the start of an answer.
        return "" if marked or s.offset < 0 else (yield from s.take(*self.unmarked))

    def _read_unmarked(self, s: Scanner, first: str) -> Read[list[ParsedCall]]:
        start = s.offset
        if first == JSON_LINE:
            yield from s.space()
            forms = ('"name": "{}"', '"name":"{}"', "'name': '{}'")
            if not (yield from s.peek(*(f.format(tool) for tool in self.tools for f in forms))):
                raise Malformed
        if fenced := first == "```":
            yield from s.take("json")
            first = yield from s.expect("{", "[")
        calls = yield from read_envelopes(s, first, self.tools)
        if fenced:
            yield from s.accept("```")
        elif self.json_closer:
            yield from s.accept("}")
            if (yield from s.accept(self.json_closer)) or (yield from s.peek(*self.openers)):
                return calls
            # An answer that opens with a call, alone on its line, is no example of one.
            if first == "{" and s.since(start).rstrip(" \t").endswith("\n"):
                return calls
        yield from s.space()
        if first == JSON_LINE or not (yield from self.over(s)):
            raise Malformed
        return calls

    def _read_text(self, s: Scanner, reply: ParsedReply, sink: TextSink) -> Read[None]:
        markers = [*self.stops, *self.ends]
        if sink is reply.answer:
            markers += [*self.noise, *(self.thoughts if self.thinks_anywhere else ())]
        if self.tools:
            markers += [*self.openers, *self.trailers, *([JSON_LINE] if self.json_closer else [])]
        while marker := (yield from s.until(*markers, sink=sink.write)):
            if marker in self.openers or marker == JSON_LINE:
                yield from self._try_calls(s, reply, sink, marker)
            elif marker in self.thoughts:
                yield from self._read_thought(s, reply, marker)
            elif marker in self.trailers:
                if not sink.after_call:
                    sink.write(marker)
                elif isinstance(sink, ThoughtSink):
                    sink.add_tentative_markup(marker)
            elif marker not in self.noise:
                blank = yield from s.space()
                follows = (*self.noise, *(self.openers if self.tools else ()))
                if not ((yield from self.over(s)) or (yield from s.peek(*follows))):
                    sink.write(marker + blank)

    def _try_calls(self, s: Scanner, reply: ParsedReply, sink: TextSink, opener: str) -> Read[None]:
        start = s.offset - len(opener)
        if sink is reply.answer:
            reply.call_start = start
        reply.calls_in_thought = isinstance(sink, ThoughtSink)
        try:
            read = self.read_calls if opener in (*self.openers, *self.bare) else self._read_unmarked
            calls = self.resolved((yield from read(s, opener)))
        except Malformed:
            reply.calls_in_thought = False
            sink.write(markup := s.since(start))
            is_marked = sink is reply.answer and opener in self.openers
            if is_marked and (name := self._attempted_tool(markup.removeprefix(opener))):
                reply.add_broken_call(name, start)
        else:
            if isinstance(sink, ThoughtSink):
                sink.add_tentative_calls(calls, start, s.since(start))
            else:
                reply.add_calls(calls, start)
        reply.call_start = None

    def _attempted_tool(self, markup: str) -> str | None:
        """Return the tool that broken markup names, if the markup goes on to a parameter of it."""
        words = (word for word in _WORD.findall(markup) if word not in _BEFORE_NAME)
        name = self.tool_named(next(words, ""))
        declared = (branch.get("properties") for branch in self.schema(name).branches)
        parameters = {key for found in declared if isinstance(found, dict) for key in found}
        return None if parameters.isdisjoint(words) else name

    def _read_thought(self, s: Scanner, reply: ParsedReply, opener: str) -> Read[None]:
        reply.thinking = True
        yield from s.take(self.thought_label)
        yield from s.run(_NEWLINES)
        # The prompt opened the thought, and the model may open it again.
        if (yield from s.take(opener)):
            yield from s.take(self.thought_label)
        thought = ThoughtSink(reply)
        # With a scanner of its own, a broken call cannot run past the thought's end.
        inside = Scanner(lambda inner: self._read_text(inner, reply, thought), s.offset)
        closed = yield from s.until(self.thoughts[opener], sink=inside.feed)
        inside.end()
        thought.end(bool(closed))
        reply.thinking = not closed
        yield from s.run(_NEWLINES)

    def over(self, s: Scanner) -> Read[bool]:
        """Whether the model has ended its reply here."""
        return bool((yield from s.exhausted()) or (yield from s.peek(*self.stops, *self.ends)))

    def close(self, s: Scanner, *closers: str) -> Read[bool]:
        """Read a call's closing marker. Models may leave it out before another call or the end."""
        return bool(
            (yield from s.accept(*(form for closer in closers for form in spellings(closer))))
            or (yield from s.peek(*self.openers))
            or (yield from self.over(s))
        )

    def require_close(self, s: Scanner, *closers: str) -> Read[None]:
        if not (yield from self.close(s, *closers)):
            raise Malformed
