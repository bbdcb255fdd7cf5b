"""Runs a template, and makes up for what it would drop or move."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.declarations import DISGUISE, declare, tool_prompt
from infermux.prompting.conversation.history import Turn, adapt, write
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]

# Put, with a number, before the name of a call whose text is to be spliced in ahead of it.
_FLAG = "\udffd"
_FLAGGED = re.compile(rf"{_FLAG}(\d+){_FLAG}")
_REPAIRS = (
    # Templates written for llama.cpp change lists in place, which the sandbox forbids, and encode
    # lazy sequences, which Python cannot.
    (r"set _ = (\w+\.\w+)\.append\((\w+)\)", r"set \1 = \1 + [\2]"),
    (r"set (\w+) = (\w+\.\w+)\.pop\(0\)", r"set \1, \2 = \2[0], \2[1:]"),
    (r"(\| *map\([^()]*\)) *\| *tojson", r"\1 | list | tojson"),
    # A seam written as an escape would no longer break the marker that it is in.
    (r"ensure_ascii *= *[Tt]rue", "ensure_ascii=false"),
)
_PROBING = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_generation_prompt": True,
    "strftime_now": lambda pattern: "2000-01-02",
}


class Renderer:
    def __init__(self, source: str, syntax: ToolSyntax) -> None:
        for pattern, repair in _REPAIRS:
            source = re.sub(pattern, repair, source)
        self._template = ChatTemplate(source)
        self.syntax = syntax

    def attempt(
        self, caps: TemplateCapabilities, messages: Messages, tools: Messages = (), **variables: Any
    ) -> str:
        """The prompt for a probe, or nothing if the template refuses it."""
        try:
            return self.render(caps, messages, tools, _PROBING | variables)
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
        turns = adapt(messages, caps, self.syntax, prompt)
        lifted = _lift_text(turns) if caps.call_text == "spliced" else []
        declared = [declare(tool, caps) for tool in tools] if native else []
        run = self._pin_tools if caps.moves_tools and declared else self._run
        text = run(write(turns, caps), declared, variables)
        return self._splice(text, lifted).replace(DISGUISE, "")

    def _run(self, messages: Messages, tools: Messages, variables: Mapping[str, Any]) -> str:
        declared = {"tools": tools} if tools else {}
        return self._template.render({**variables, **declared, "messages": messages})

    def _pin_tools(self, messages: Messages, tools: Messages, variables: Mapping[str, Any]) -> str:
        """Keep the tools where they stood on the first turn."""
        users = (at for at, message in enumerate(messages) if message["role"] == "user")
        head = messages[: next(users, 0) + 1]
        closed = {**variables, "add_generation_prompt": False}
        without, whole = self._run(head, (), closed), self._run(messages, (), variables)
        if not whole.startswith(without):
            return self._run(messages, tools, variables)
        return self._run(head, tools, closed) + whole[len(without) :]

    def _splice(self, text: str, lifted: list[str]) -> str:
        if not lifted:
            return text
        first, *rest = _FLAGGED.split(text)
        pieces = [first]
        waiting = {str(number): words for number, words in enumerate(lifted)}
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            at = call_start(pieces[-1], self.syntax)
            if at >= 0 and (words := waiting.pop(number, None)):
                pieces[-1] = pieces[-1][:at] + self.syntax.preamble(words) + pieces[-1][at:]
            pieces.append(following)
        return "".join(pieces)


def call_start(text: str, syntax: ToolSyntax) -> int:
    """Where the markup begins of a call whose name comes right after `text`, or -1."""
    reach = max(0, len(text) - 120)
    at = max((text.rfind(opener, reach) for opener in syntax.openers), default=-1)
    before = text[: max(0, at)].rstrip()
    outer = [opener for opener in syntax.openers if before.endswith(opener)]
    return len(before) - len(outer[0]) if outer else at


def _lift_text(turns: list[Turn]) -> list[str]:
    lifted: list[str] = []
    for turn in turns:
        if turn.calls and turn.text:
            flag = f"{_FLAG}{len(lifted)}{_FLAG}"
            turn.calls[0] = replace(turn.calls[0], name=flag + turn.calls[0].name)
            lifted.append(turn.text)
            turn.text = ""
    return lifted
