"""Finds a template's capabilities by rendering small conversations and inspecting the prompts."""

import json
import re
from typing import Any

from infermux.core.events import ToolCall
from infermux.core.request import Tool
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.conversation.renderer import Messages, TemplateRenderer, call_start
from infermux.prompting.parsing import OutputParser

_Json = dict[str, Any]

# Every text in a probe is a word of this form, which no template contains by itself.
_WORD = re.compile(r"qz[a-z]+\d")
_TOOL = "probe_tool"
_THINKING = {"enable_thinking": True, "thinking": True}


def _message(role: str, number: int = 1) -> _Json:
    return {"role": role, "content": f"qz{role}{number}"}


def _tool_round(*numbers: int, **fields: str) -> list[_Json]:
    """Return an assistant's message with a call for each number, followed by the results."""
    calls = [
        {"id": n, "function": {"name": _TOOL, "arguments": {"key": f"qzargument{n}"}}}
        for n in numbers
    ]
    results = [_message("tool", n) | {"tool_call_id": n} for n in numbers]
    return [{"role": "assistant", **fields, "tool_calls": calls}, *results]


def _tools(**properties: Any) -> list[_Json]:
    schema = {"key": {"type": "string", "description": "A key."}} | properties
    parameters = {"type": "object", "properties": schema, "required": ["key"]}
    return [{"function": {"name": _TOOL, "description": "A probe.", "parameters": parameters}}]


_SYSTEM, _USER, _ASSISTANT = _message("system"), _message("user"), _message("assistant")
_SYSTEM_2, _USER_2 = _message("system", 2), _message("user", 2)


def probe_capabilities(renderer: TemplateRenderer, has_syntax: bool) -> TemplateCapabilities:
    prober = _CapabilityProber(renderer)
    prober.probe_turns()
    if has_syntax:
        prober.probe_tools()
    prober.probe_order()
    return prober.caps


class _CapabilityProber:
    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer = renderer
        self._syntax = renderer.syntax
        self.caps = TemplateCapabilities(declares_tools=False, writes_calls=False)

    def _render(self, messages: Messages, tools: Messages | None = None, **variables: Any) -> str:
        if tools is None:
            tools = _tools() if self.caps.declares_tools else ()
        return self._renderer.render_probe(self.caps, messages, tools, **variables)

    def _renders(self, *messages: _Json, **variables: Any) -> bool:
        """Whether every probe word in the messages is rendered once, and in order."""
        words = _WORD.findall(json.dumps(messages))
        return _WORD.findall(self._render(messages, **variables)) == words

    def _prompts_reply(self, *messages: _Json) -> bool:
        """Whether the messages are rendered, and get a generation prompt as a user's turn does."""

        def has_prompt(probe: Messages) -> bool:
            return self._render(probe) != self._render(probe, add_generation_prompt=False)

        return self._renders(*messages) and has_prompt(messages) == has_prompt([_USER])

    def _set(self, **changes: Any) -> None:
        self.caps = self.caps._replace(**changes)

    def _adopt_first(self, options: list[_Json], *messages: _Json, **variables: Any) -> bool:
        """Adopt the first of `options` with which the messages render. Return whether one did."""
        before = self.caps
        for option in options:
            self.caps = before._replace(**option)
            if self._renders(*messages, **variables):
                return True
        self.caps = before
        return False

    def probe_turns(self) -> None:
        self._adopt_first([{}, {"needs_content_parts": True}], _USER)
        required = {"reasoning_key": "reasoning_content", "needs_reasoning": True}
        self._adopt_first([{}, required], _USER, _ASSISTANT, _USER_2)
        self._set(allows_system=self._renders(_SYSTEM, _USER, _ASSISTANT, _USER_2))
        repeated = (_USER, _USER_2, _ASSISTANT, _message("assistant", 2), _USER)
        self._set(allows_repeated_role=self._renders(*repeated))
        empty = {"role": "assistant", "content": ""}
        self._set(allows_empty_turns=self._renders(_USER, empty, _USER_2))

    def probe_tools(self) -> None:
        self._set(declares_tools=True)
        declaration = self._render([_USER])
        self._set(declares_tools=_TOOL in declaration)
        self._probe_calls()
        shows_syntax = any(opener in declaration for opener in self._syntax.openers)
        if not (self.caps.writes_calls or shows_syntax or self._syntax.calls_in_text):
            self._set(declares_tools=False)
        if self.caps.declares_tools:
            self._probe_schemas()
        if self.caps.declares_tools and not self.caps.writes_calls:
            self._adopt_first(
                [{"keeps_tool_role": True}], _USER, *_tool_round(1, 2), _ASSISTANT, _USER_2
            )

    def _probe_calls(self) -> None:
        before = self.caps
        self._set(writes_calls=True)
        found = []
        for as_text in (False, True):
            for null in (False, True):
                self._set(needs_arguments_as_text=as_text, needs_null_content=null)
                if length := self._calls_length():
                    found.append((length, null, self.caps))
            if found:
                break
        # The shortest prompt wins: the wrong kind of empty content adds "None", or a whole turn.
        self.caps = min(found)[2] if found else before
        if not found:
            return
        self._set(allows_parallel_calls=self._renders(_USER, *_tool_round(1, 2)))
        if self._syntax.counts_calls:
            self._set(call_ids="counted")
            text = self._render([_USER, *_tool_round(1), *_tool_round(2)])
            if text.count(f"{_TOOL}:1") == 1:
                self._set(call_ids="indexed")
        ways = [{"call_text": way} for way in ("together", "spliced", "apart")]
        with_text = (_USER, *_tool_round(1, content="qztext1"), _ASSISTANT, _USER_2)
        if not self._adopt_first(ways, *with_text):
            self.caps = before

    def _calls_length(self) -> int:
        """Return the length of a prompt with two rounds of calls, or 0 if either does not parse."""
        messages = (_USER, *_tool_round(1), *_tool_round(2))
        text = self._render(messages)
        if _WORD.findall(text) != _WORD.findall(json.dumps(messages)) or "'qzargument1'" in text:
            return 0
        openers = set()
        for number in (1, 2):
            named = text.rfind(_TOOL, 0, text.find(f"qzargument{number}"))
            start = call_start(text[:named], self._syntax)
            if start < 0:
                start = text.rfind("{", 0, named)
            openers.add(re.sub(r"\d", "", text[start:named]))
            if not self._parses_as_call(text[start : text.find(f"qztool{number}")], number):
                return 0
        return len(text) if len(openers) == 1 else 0

    def _parses_as_call(self, text: str, number: int) -> bool:
        parser = OutputParser(type(self._syntax), [Tool(_TOOL)])
        events = parser.feed(text) + parser.finish()
        expected = json.dumps({"key": f"qzargument{number}"})
        return any(isinstance(e, ToolCall) and e.arguments == expected for e in events)

    def _probe_schemas(self) -> None:
        awkward = _tools(
            union={"anyOf": [{"type": "string", "enum": ["qzchoice1"]}, {"type": "integer"}]},
            optional={"type": ["string", "null"]},
            level={"type": "integer", "enum": [1, 2], "default": 1},
            anything={},
        )
        self._set(allows_any_schema="qzchoice1" in self._render([_USER], awkward))
        keyword = _tools(type={"type": "string", "description": "qzkeyword1"})
        self._set(hides_keywords="qzkeyword1" not in self._render([_USER], keyword))
        text = self._render([_USER, _ASSISTANT, _USER_2])
        self._set(moves_tools=text.find(_TOOL) > text.find(_ASSISTANT["content"]) >= 0)

    def probe_order(self) -> None:
        calls = _tool_round(1)
        if self.caps.writes_calls:
            self._set(allows_user_after_tool=self._prompts_reply(_USER, *calls, _USER_2))
        self._set(
            allows_late_system=self._prompts_reply(_SYSTEM, _USER, _ASSISTANT, _USER_2, _SYSTEM_2)
            and self._prompts_reply(_USER, _ASSISTANT, _SYSTEM_2, _USER_2)
            and self._prompts_reply(_USER, *calls, _SYSTEM_2),
            allows_any_start=self._renders(_ASSISTANT, _USER)
            and self._renders(*calls)
            and self._prompts_reply(_SYSTEM),
        )
        keys = ("reasoning_content", "thinking", "reasoning", "content")
        fields = [{"reasoning_key": key} for key in keys]
        thought = {"reasoning_content": "qzthought1"}
        if not self._adopt_first(fields[:3], _USER, *_tool_round(1, **thought), **_THINKING):
            self._adopt_first(fields[:3], _USER, thought | _ASSISTANT, **_THINKING)
        if self.caps.reasoning_key is None and "[THINK]" in self._syntax.thoughts:
            self._adopt_first(fields[3:], _USER, thought | _ASSISTANT, _USER_2)
