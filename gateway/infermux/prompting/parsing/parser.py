"""The parser that engines use."""

from collections.abc import Iterable

from infermux.core.events import Event
from infermux.core.request import Tool
from infermux.prompting.parsing.calls import NAME
from infermux.prompting.parsing.lookup import syntax_named
from infermux.prompting.parsing.reply import Reply
from infermux.prompting.parsing.scanner import Scanner
from infermux.prompting.parsing.syntax import ToolSyntax


class OutputParser:
    """Turns one reply into `TextDelta`, `ReasoningDelta` and complete `ToolCall` events.

    `family` is a tool syntax, or its name. Feed it the model's text with special tokens spelled
    out. `prompt` shows whether a thought or a call is open already. `template` matters only to
    `opening`, where it settles the generation. `prefilled` says that the reply began in the prompt.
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
        self._reply, self._scanner = _resume(self._syntax)
        self._finished = False

    @property
    def stops(self) -> tuple[str, ...]:
        """Strings that end the model's turn, though the engine may not know them as end tokens."""
        return self._syntax.stops

    @property
    def thinking(self) -> bool:
        return self._reply.thinking

    @property
    def in_call(self) -> bool:
        return self._reply.call_start is not None

    @property
    def call_offsets(self) -> list[int]:
        """For each call so far, where its markup began in all the text that was fed."""
        return self._reply.call_offsets

    def feed(self, text: str) -> list[Event]:
        if not self._finished:
            self._scanner.feed(text)
        return self._drain()

    def finish(self, truncated: bool = False) -> list[Event]:
        """What was held back. `truncated` says that the model did not choose to end here."""
        if not self._finished:
            self._finished = True
            self._reply.truncated = truncated
            if not (truncated and self._call_is_open()):
                self._scanner.end()
                self._reply.answer.close()
        return self._drain()

    def opening(self, name: str | None, after: str) -> str:
        """What to append to `after`, so that the model writes a call's JSON arguments next.

        With no name, it writes the tool's name next. `after` is the reply so far, with no call
        open. If it is inside a thought, the opening closes that.
        """
        lead = self._end_of_thought(after)
        return lead + self._syntax.opening(name, after + lead)

    def answering(self, after: str) -> str:
        """What to append to `after`, so that the model writes its answer next."""
        lead = self._end_of_thought(after)
        return lead + self._syntax.begin_answer(after + lead)

    def _end_of_thought(self, after: str) -> str:
        reply, scanner = _resume(self._syntax)
        scanner.feed(after)
        lead = self._syntax.end_thought() if reply.thinking else ""
        return lead.removeprefix("\n") if after.endswith("\n") else lead

    def _call_is_open(self) -> bool:
        if self._reply.call_start is None:
            return False
        markup = self._scanner.since(self._reply.call_start)
        # Until it names a tool, a reply that only begins with a bracket is an answer.
        bare = markup.startswith((*self._syntax.bare, *self._syntax.unmarked))
        marked = markup.startswith(self._syntax.openers) or not bare
        return marked or not self._syntax.tools.keys().isdisjoint(NAME.findall(markup))

    def _drain(self) -> list[Event]:
        events, self._reply.events = self._reply.events, []
        return events


def _resume(syntax: ToolSyntax) -> tuple[Reply, Scanner]:
    """A reader in the state in which the prompt leaves the model."""

    def start(written: str) -> tuple[Reply, Scanner]:
        reply = Reply(bool(syntax.tools))
        scanner = Scanner(lambda s: syntax.read(s, reply), -len(written))
        scanner.feed(written)
        return reply, scanner

    reply, scanner = start(syntax.turn_so_far())
    if not reply.thinking and reply.call_start is None:
        return start("")
    reply.forget()
    return reply, scanner
