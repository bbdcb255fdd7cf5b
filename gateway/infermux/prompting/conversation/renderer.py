"""Runs a chat template, and restores what the template would drop or move."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.declarations import KEYWORD_SUFFIX, declare_tool, tool_prompt
from infermux.prompting.conversation.history import Turn, adapt_history, to_messages
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]

# Encloses a number before a call's name, to mark where that call's text is spliced back in.
_SPLICE_MARK = "\udffd"
_NUMBERED_SPLICE_MARK = re.compile(rf"{_SPLICE_MARK}(\d+){_SPLICE_MARK}")
_SOURCE_REPAIRS = (
    # Templates written for llama.cpp change lists in place, which the sandbox forbids, and encode
    # lazy sequences, which Python cannot.
    (r"set _ = (\w+\.\w+)\.append\((\w+)\)", r"set \1 = \1 + [\2]"),
    (r"set (\w+) = (\w+\.\w+)\.pop\(0\)", r"set \1, \2 = \2[0], \2[1:]"),
    (r"(\| *map\([^()]*\)) *\| *tojson", r"\1 | list | tojson"),
    # Written as an escape, a seam (see prompt.py) would not break up the marker that it is in.
    (r"ensure_ascii *= *[Tt]rue", "ensure_ascii=false"),
)
_PROBE_VARIABLES = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_generation_prompt": True,
    "strftime_now": lambda pattern: "2000-01-02",
}


class TemplateRenderer:
    def __init__(self, source: str, syntax: ToolSyntax) -> None:
        for pattern, repair in _SOURCE_REPAIRS:
            source = re.sub(pattern, repair, source)
        self._template = ChatTemplate(source)
        self.syntax = syntax

    def render_probe(
        self, caps: TemplateCapabilities, messages: Messages, tools: Messages = (), **variables: Any
    ) -> str:
        """Render a probe. Return "" if the template refuses it."""
        try:
            return self.render(caps, messages, tools, _PROBE_VARIABLES | variables)
        except InvalidRequest:
            return ""

    def render(
        self,
        caps: TemplateCapabilities,
        messages: Messages,
        tools: Messages,
        variables: Mapping[str, Any],
    ) -> str:
        native = caps.declares_tools
        prompt = tool_prompt(tools, self.syntax) if tools and not native else ""
        turns = adapt_history(messages, caps, self.syntax, prompt)
        lifted = _lift_text(turns) if caps.call_text == "spliced" else []
        declared = [declare_tool(tool, caps) for tool in tools] if native else []
        run = self._pin_tools if caps.moves_tools and declared else self._run
        text = run(to_messages(turns, caps), declared, variables)
        return self._splice(text, lifted).replace(KEYWORD_SUFFIX, "")

    def _run(self, messages: Messages, tools: Messages, variables: Mapping[str, Any]) -> str:
        declared = {"tools": tools} if tools else {}
        return self._template.render({**variables, **declared, "messages": messages})

    def _pin_tools(self, messages: Messages, tools: Messages, variables: Mapping[str, Any]) -> str:
        """Render with the tools where they stood on the first turn, so the prefix stays cached."""
        users = (at for at, message in enumerate(messages) if message["role"] == "user")
        head = messages[: next(users, 0) + 1]
        closed = {**variables, "add_generation_prompt": False}
        without, whole = self._run(head, (), closed), self._run(messages, (), variables)
        if not whole.startswith(without):
            return self._run(messages, tools, variables)
        return self._run(head, tools, closed) + whole[len(without) :]

    def _splice(self, text: str, lifted: list[str]) -> str:
        """Put each text that `_lift_text` removed back into the prompt, ahead of its call."""
        if not lifted:
            return text
        first, *rest = _NUMBERED_SPLICE_MARK.split(text)
        pieces = [first]
        waiting = {str(number): words for number, words in enumerate(lifted)}
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            at = call_start(pieces[-1], self.syntax)
            if at >= 0 and (words := waiting.pop(number, None)):
                pieces[-1] = pieces[-1][:at] + self.syntax.preamble(words) + pieces[-1][at:]
            pieces.append(following)
        return "".join(pieces)


def call_start(text: str, syntax: ToolSyntax) -> int:
    """Return where a call's markup begins in `text`, which ends just before its name, or -1."""
    search_from = max(0, len(text) - 120)
    at = max((text.rfind(opener, search_from) for opener in syntax.openers), default=-1)
    before = text[: max(0, at)].rstrip()
    outer = [opener for opener in syntax.openers if before.endswith(opener)]
    return len(before) - len(outer[0]) if outer else at


def _lift_text(turns: list[Turn]) -> list[str]:
    """Remove and return the text of each turn that has calls, and mark its first call."""
    lifted: list[str] = []
    for turn in turns:
        if turn.calls and turn.text:
            mark = f"{_SPLICE_MARK}{len(lifted)}{_SPLICE_MARK}"
            turn.calls[0] = replace(turn.calls[0], name=mark + turn.calls[0].name)
            lifted.append(turn.text)
            turn.text = ""
    return lifted
