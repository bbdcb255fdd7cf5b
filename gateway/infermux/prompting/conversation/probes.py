"""Finds a template's capabilities by rendering small conversations, and seeing what comes out."""

import json
import re
from typing import Any

from infermux.core.request import Tool
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.renderer import Messages, Renderer, call_start
from infermux.prompting.parsing.reply import Reply
from infermux.prompting.parsing.scanner import Scanner

Message = dict[str, Any]

# Each text in a probe is a word of this form, which no template has of its own.
_WORD = re.compile(r"qz[a-z]+\d")
_NAME = "probe_tool"
_THINKING = {"enable_thinking": True, "thinking": True}


def _say(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"qz{role}{number}"}


def _round(*numbers: int, **fields: str) -> list[Message]:
    """A message with a call for each number, and the results."""
    calls = [
        {"id": n, "function": {"name": _NAME, "arguments": {"key": f"qzargument{n}"}}}
        for n in numbers
    ]
    results = [_say("tool", n) | {"tool_call_id": n} for n in numbers]
    return [{"role": "assistant", **fields, "tool_calls": calls}, *results]


def _tools(**properties: Any) -> list[Message]:
    schema = {"key": {"type": "string", "description": "A key."}} | properties
    parameters = {"type": "object", "properties": schema, "required": ["key"]}
    return [{"function": {"name": _NAME, "description": "A probe.", "parameters": parameters}}]


_SYSTEM, _USER, _ASSISTANT = _say("system"), _say("user"), _say("assistant")
_LATE, _AGAIN = _say("system", 2), _say("user", 2)


def learn(renderer: Renderer, has_syntax: bool) -> TemplateCapabilities:
    prober = _Prober(renderer)
    prober.learn_turns()
    if has_syntax:
        prober.learn_tools()
    prober.learn_order()
    return prober.caps


class _Prober:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._syntax = renderer.syntax
        self.caps = TemplateCapabilities(declares_tools=False, writes_calls=False)

    def _render(self, messages: Messages, tools: Messages | None = None, **variables: Any) -> str:
        if tools is None:
            tools = _tools() if self.caps.declares_tools else ()
        return self._renderer.attempt(self.caps, messages, tools, **variables)

    def _shows(self, *messages: Message, **variables: Any) -> bool:
        """Whether every word comes out once, in order."""
        words = _WORD.findall(json.dumps(messages))
        return _WORD.findall(self._render(messages, **variables)) == words

    def _invites(self, *messages: Message) -> bool:
        """Whether it shows them, and then asks for a reply as it does after the user's turn."""

        def asks(probe: Messages) -> bool:
            return self._render(probe) != self._render(probe, add_generation_prompt=False)

        return self._shows(*messages) and asks(messages) == asks([_USER])

    def _set(self, **changes: Any) -> None:
        self.caps = self.caps._replace(**changes)

    def _choose(self, options: list[dict[str, Any]], *messages: Message, **variables: Any) -> bool:
        """Adopt the first of `options` under which the messages are shown."""
        before = self.caps
        for option in options:
            self.caps = before._replace(**option)
            if self._shows(*messages, **variables):
                return True
        self.caps = before
        return False

    def learn_turns(self) -> None:
        self._choose([{}, {"content_parts": True}], _USER)
        required = {"reasoning": "reasoning_content", "needs_reasoning": True}
        self._choose([{}, required], _USER, _ASSISTANT, _AGAIN)
        self._set(system=self._shows(_SYSTEM, _USER, _ASSISTANT, _AGAIN))
        self._set(repeats=self._shows(_USER, _AGAIN, _ASSISTANT, _say("assistant", 2), _USER))
        self._set(empty_turns=self._shows(_USER, {"role": "assistant", "content": ""}, _AGAIN))

    def learn_tools(self) -> None:
        self._set(declares_tools=True)
        declaration = self._render([_USER])
        self._set(declares_tools=_NAME in declaration)
        self._learn_calls()
        taught = any(opener in declaration for opener in self._syntax.openers)
        if not (self.caps.writes_calls or taught or self._syntax.calls_in_text):
            self._set(declares_tools=False)
        if self.caps.declares_tools:
            self._learn_schemas()

    def _learn_calls(self) -> None:
        before = self.caps
        found = []
        for as_text in (False, True):
            for null in (False, True):
                self._set(writes_calls=True, arguments_as_text=as_text, null_content=null)
                if length := self._calls_length():
                    found.append((length, null, self.caps))
            if found:
                break
        # The wrong kind of empty content shows as "None", or as a turn of its own.
        self.caps = min(found)[2] if found else before
        if not found:
            return
        self._set(parallel_calls=self._shows(_USER, *_round(1, 2)))
        if self._syntax.counts_calls:
            self._set(ids="counted")
            if self._render([_USER, *_round(1), *_round(2)]).count(f"{_NAME}:1") == 1:
                self._set(ids="indexed")
        ways: list[dict[str, Any]] = [
            {"call_text": way} for way in ("together", "spliced", "apart")
        ]
        with_text = (_USER, *_round(1, content="qztext1"), _ASSISTANT, _AGAIN)
        if not self._choose(ways, *with_text):
            self.caps = before

    def _calls_length(self) -> int:
        """The length of a prompt with two rounds of calls, if both are in the family's syntax."""
        messages = (_USER, *_round(1), *_round(2))
        text = self._render(messages)
        if _WORD.findall(text) != _WORD.findall(json.dumps(messages)) or "'qzargument1'" in text:
            return 0
        openers = set()
        for number in (1, 2):
            named = text.rfind(_NAME, 0, text.find(f"qzargument{number}"))
            start = call_start(text[:named], self._syntax)
            if start < 0:
                start = text.rfind("{", 0, named)
            openers.add(re.sub(r"\d", "", text[start:named]))
            if not self._is_call(text[start : text.find(f"qztool{number}")], number):
                return 0
        return len(text) if len(openers) == 1 else 0

    def _is_call(self, text: str, number: int) -> bool:
        syntax = type(self._syntax)([Tool(_NAME)])
        reply = Reply(has_tools=True)
        scanner = Scanner(lambda s: syntax.read(s, reply))
        scanner.feed(text)
        scanner.end()
        expected = json.dumps({"key": f"qzargument{number}"})
        return any(getattr(event, "arguments", None) == expected for event in reply.events)

    def _learn_schemas(self) -> None:
        awkward = _tools(
            union={"anyOf": [{"type": "string", "enum": ["qzchoice1"]}, {"type": "integer"}]},
            optional={"type": ["string", "null"]},
            level={"type": "integer", "enum": [1, 2], "default": 1},
            anything={},
        )
        self._set(any_schema="qzchoice1" in self._render([_USER], awkward))
        keyword = _tools(type={"type": "string", "description": "qzkeyword1"})
        self._set(hides_keywords="qzkeyword1" not in self._render([_USER], keyword))
        text = self._render([_USER, _ASSISTANT, _AGAIN])
        self._set(moves_tools=text.find(_NAME) > text.find(_ASSISTANT["content"]) >= 0)

    def learn_order(self) -> None:
        calls = _round(1)
        self._set(
            user_after_tool=not self.caps.writes_calls or self._invites(_USER, *calls, _AGAIN)
        )
        self._set(
            late_system=self._invites(_SYSTEM, _USER, _ASSISTANT, _AGAIN, _LATE)
            and self._invites(_USER, _ASSISTANT, _LATE, _AGAIN)
            and self._invites(_USER, *calls, _LATE),
            any_start=self._shows(_ASSISTANT, _USER)
            and self._shows(*calls)
            and self._invites(_SYSTEM),
        )
        keys = ("reasoning_content", "thinking", "reasoning", "content")
        fields: list[dict[str, Any]] = [{"reasoning": key} for key in keys]
        thought = {"reasoning_content": "qzthought1"}
        if not self._choose(fields[:3], _USER, *_round(1, **thought), **_THINKING):
            self._choose(fields[:3], _USER, thought | _ASSISTANT, **_THINKING)
        if self.caps.reasoning is None and "[THINK]" in self._syntax.thoughts:
            self._choose(fields[3:], _USER, thought | _ASSISTANT, _AGAIN)
