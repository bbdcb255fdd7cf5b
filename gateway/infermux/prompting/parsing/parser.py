"""The parser that engines use."""

import re
from collections.abc import Iterable

from infermux.core.events import Event
from infermux.core.request import Tool
from infermux.prompting.parsing.calls import NAME
from infermux.prompting.parsing.lookup import syntax_named
from infermux.prompting.parsing.reply import BrokenCall, ParsedReply
from infermux.prompting.parsing.scanner import Scanner
from infermux.prompting.parsing.syntax import JSON_LINE, ToolSyntax

_ENVELOPE_NAME = re.compile(r"""\{\s{0,16}["']name["']: ?["']([\w.-]+)["'],\s{0,16}["']arguments""")


class OutputParser:
    """Turns one reply into `TextDelta`, `ReasoningDelta` and complete `ToolCall` events.

    Feed it the model's text with special tokens spelled out. `family` is a tool syntax, or its
    name. `prompt` shows whether a thought or a call is open already. `template` tells `opening`
    which version of the syntax to write. `prefilled` says that the reply began in the prompt.
    """

    def __init__(
        self,
        family: str | type[ToolSyntax] | None,
        tools: Iterable[Tool] = (),
        prompt: str = "",
        template: str = "",
        *,
        prefilled: bool = False,
    ) -> None:
        syntax = family if isinstance(family, type) else syntax_named(family)
        self._syntax = syntax(tools, prompt, template)
        if prefilled:
            self._syntax.unmarked = ()
        self._reply, self._scanner = _start_reader(self._syntax)
        self._finished = False

    @property
    def stops(self) -> tuple[str, ...]:
        """Strings that end the model's turn, though the engine may not know them as end tokens."""
        return self._syntax.stops

    @property
    def thinking(self) -> bool:
        return self._reply.thinking

    @property
    def can_close_thought(self) -> bool:
        """Whether a thought is open, and closing it here would spoil no call inside it."""
        return self._reply.thinking and not self._reply.calls_in_thought

    @property
    def in_call(self) -> bool:
        return self._reply.call_start is not None

    @property
    def call_offsets(self) -> list[int]:
        """For each call so far, where its markup began in all the text that was fed."""
        return self._reply.call_offsets

    @property
    def broken_call(self) -> BrokenCall | None:
        return self._reply.broken_call

    def feed(self, text: str) -> list[Event]:
        if not self._finished:
            self._scanner.feed(text)
        return self._drain()

    def finish(self, truncated: bool = False) -> list[Event]:
        """Return the events that were held back. `truncated` means that the reply was cut off."""
        if not self._finished:
            self._finished = True
            self._reply.truncated = truncated
            if not (truncated and self._call_is_open()):
                self._scanner.end()
                self._reply.answer.close()
        return self._drain()

    def unread_call(self, written: str) -> str | None:
        """Return the tool that a whole reply names last, if the reply ends as a call in JSON does.

        This finds a call that is both broken and without its opening marker, even in a thought.
        """
        closer = self._syntax.json_closer
        if not (closer and written.rstrip().endswith(closer)):
            return None
        names = _ENVELOPE_NAME.findall(written.rstrip().removesuffix(closer).rpartition(closer)[2])
        return names[-1] if names else None

    def opening(self, name: str | None, after: str) -> str:
        """Return what to append to `after`, so that the model writes a call's arguments next.

        With no name, the model writes the tool's name next. `after` is the reply so far, with no
        call open. If it ends inside a thought, the opening closes the thought.
        """
        lead = self._end_of_thought(after)
        return lead + self._syntax.opening(name, after + lead)

    def answering(self, after: str) -> str:
        """Return what to append to `after`, so that the model writes its answer next."""
        lead = self._end_of_thought(after)
        return lead + self._syntax.begin_answer(after + lead)

    def closing_thought(self, after: str) -> str:
        """Return what to append to `after`, so that the model writes its answer or a call next."""
        if not self._syntax.tools:
            return self.answering(after)
        lead = self._end_of_thought(after)
        return lead + self._syntax.new_message(after + lead)

    def _end_of_thought(self, after: str) -> str:
        reply, scanner = _start_reader(self._syntax)
        scanner.feed(after)
        lead = self._syntax.end_thought() if reply.thinking else ""
        return lead.removeprefix("\n") if after.endswith("\n") else lead

    def _call_is_open(self) -> bool:
        if self._reply.call_start is None:
            return False
        markup = self._scanner.since(self._reply.call_start)
        # Until it names a tool, a reply that only begins with a bracket is an answer.
        bare = markup.startswith((*self._syntax.bare, *self._syntax.unmarked, JSON_LINE))
        marked = markup.startswith(self._syntax.openers) or not bare
        return marked or not self._syntax.tools.keys().isdisjoint(NAME.findall(markup))

    def _drain(self) -> list[Event]:
        events, self._reply.events = self._reply.events, []
        return events


def _start_reader(syntax: ToolSyntax) -> tuple[ParsedReply, Scanner]:
    """Start a reader inside any thought or call that the prompt left open."""

    def start(written: str) -> tuple[ParsedReply, Scanner]:
        reply = ParsedReply(bool(syntax.tools))
        scanner = Scanner(lambda s: syntax.read(s, reply), -len(written))
        scanner.feed(written)
        return reply, scanner

    reply, scanner = start(syntax.turn_so_far())
    if not reply.thinking and reply.call_start is None:
        return start("")
    reply.discard_output()
    return reply, scanner
