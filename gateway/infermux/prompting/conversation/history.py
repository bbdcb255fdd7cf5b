"""Rewrites messages into a form that a template accepts. Each step keeps the text in order."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.parsing.calls import call_id
from infermux.prompting.parsing.syntax import ToolSyntax

# The only words that are put into anyone's mouth.
_FIRST_TURN = "Begin."
_AFTER_RESULT = "Understood."
_NO_RESULT = "(no result)"
# Given a result in tags, a small model repeats its call or echoes the tags.
_RESULT = "The {tool} returned this result:\n{text}\n\n{advice}"
_ADVICE = "Use the result to answer in a plain sentence. Call a tool only if more is needed."


@dataclass
class PastCall:
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass
class Turn:
    """A message. An assistant's turn holds the results of its calls."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[PastCall] = field(default_factory=list)
    name: str | None = None
    # It was a system message or a result, and shares a turn with the user's text after it.
    joins: bool = False


def adapt(
    messages: Iterable[Mapping[str, Any]],
    caps: TemplateCapabilities,
    syntax: ToolSyntax,
    tool_prompt: str,
) -> list[Turn]:
    turns = _read(messages)
    if tool_prompt:
        if not turns or turns[0].role != "system":
            turns.insert(0, Turn("system"))
        turns[0].text = _paragraphs([turns[0].text, tool_prompt])
    if not caps.writes_calls:
        turns = list(_calls_as_text(turns, syntax))
    if not caps.empty_turns:
        turns = [turn for turn in turns if turn.role != "assistant" or turn.text or turn.calls]
    for at, turn in enumerate(turns):
        if turn.role == "system" and not (caps.late_system if at else caps.system):
            turn.role, turn.joins = "user", at == 0
    first = int(bool(turns) and turns[0].role == "system")
    if not caps.any_start and (len(turns) == first or turns[first].role != "user"):
        turns.insert(first, Turn("user", _FIRST_TURN))
    return list(_separate(_merge(turns, caps), caps))


def _read(messages: Iterable[Mapping[str, Any]]) -> list[Turn]:
    turns: list[Turn] = []
    waiting: dict[object, deque[PastCall]] = {}
    answered: list[PastCall] = []

    def settle(last: bool) -> None:
        if not waiting:
            return
        unanswered = [call for call in turns[-1].calls if call.result is None]
        # Many templates pair results with calls by position alone.
        turns[-1].calls = answered + unanswered
        if answered or not last:
            for call in unanswered:
                call.result = _NO_RESULT
        waiting.clear()
        answered.clear()

    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        text = message.get("content") or ""
        if role == "tool" and (queue := waiting.get(message.get("tool_call_id"))):
            answered.append(queue.popleft())
            answered[-1].result = text
            continue
        settle(last=False)
        if role == "tool":
            turns.append(Turn("user", result_as_text(text), joins=True))
        elif role == "system" and len(turns) == 1 and turns[0].role == "system":
            turns[0].text = _paragraphs([turns[0].text, text])
        else:
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            turns.append(Turn(role, text, reasoning, name=message.get("name")))
            waiting = defaultdict(deque)
            for item in message.get("tool_calls") or ():
                function = item["function"]
                call = PastCall(function["name"], _mapping(function.get("arguments")))
                turns[-1].calls.append(call)
                waiting[item.get("id")].append(call)
    settle(last=True)
    return turns


def _mapping(arguments: Any) -> dict[str, Any]:
    value = arguments or {}
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    return dict(value) if isinstance(value, Mapping) else {"arguments": arguments}


def result_as_text(text: str, name: str = "") -> str:
    return _RESULT.format(tool=f"{name} tool".lstrip(), text=text, advice=_ADVICE)


def _calls_as_text(turns: list[Turn], syntax: ToolSyntax) -> Iterator[Turn]:
    for turn in turns:
        written = syntax.write_all([(call.name, call.arguments) for call in turn.calls])
        yield replace(turn, text="\n".join(filter(None, [turn.text, written])), calls=[])
        for call in turn.calls:
            if call.result is not None and syntax.calls_in_text:
                yield Turn("tool", call.result)
            elif call.result is not None:
                yield Turn("user", result_as_text(call.result, call.name), joins=True)


def _merge(turns: list[Turn], caps: TemplateCapabilities) -> Iterator[Turn]:
    groups: list[list[Turn]] = []
    for turn in turns:
        last = groups[-1][-1] if groups else None
        # Some APIs send a call as a message of its own, after the text that led to it.
        continues = bool(turn.calls) or not caps.repeats
        if last and last.role == turn.role and not last.calls and (last.joins or continues):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    for group in groups:
        text = _paragraphs(turn.text for turn in group)
        reasoning = _paragraphs(turn.reasoning for turn in group)
        yield replace(group[0], text=text, reasoning=reasoning, calls=group[-1].calls)


def _separate(turns: Iterable[Turn], caps: TemplateCapabilities) -> Iterator[Turn]:
    after_result = False
    for turn in turns:
        if after_result and turn.role != "assistant" and not caps.user_after_tool:
            yield Turn("assistant", _AFTER_RESULT)
        after_result = bool(turn.calls)
        if turn.calls and turn.text and caps.call_text == "apart":
            yield replace(turn, calls=[])
            turn = Turn("assistant", calls=turn.calls)
        if caps.parallel_calls:
            yield turn
        else:
            yield replace(turn, calls=turn.calls[:1])
            yield from (Turn("assistant", calls=[call]) for call in turn.calls[1:])


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def write(turns: Iterable[Turn], caps: TemplateCapabilities) -> list[dict[str, Any]]:
    """The messages as the template reads them."""
    messages = []
    # Ids are made from positions: clients rewrite theirs, which would change the prompt.
    numbers = itertools.count()
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": _content(turn.text, caps)}
        messages.append(message)
        if turn.name:
            message["name"] = turn.name
        if turn.calls and not turn.text and caps.null_content:
            message["content"] = None
        if turn.reasoning and caps.reasoning == "content":
            thought = {"type": "thinking", "thinking": turn.reasoning}
            message["content"] = [thought, {"type": "text", "text": turn.text}]
        elif caps.reasoning and (turn.reasoning or _needs_reasoning(turn, caps)):
            message[caps.reasoning] = turn.reasoning
        for index, call in enumerate(turn.calls):
            number = next(numbers)
            count = index if caps.ids == "indexed" else number
            key = call_id(number) if caps.ids == "plain" else f"functions.{call.name}:{count}"
            arguments: object = call.arguments
            if caps.arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            item = {"id": key, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(item)
            if call.result is not None:
                result = {"role": "tool", "content": _content(call.result, caps)}
                messages.append(result | {"tool_call_id": key, "name": call.name})
    return messages


def _needs_reasoning(turn: Turn, caps: TemplateCapabilities) -> bool:
    return caps.needs_reasoning and turn.role == "assistant"


def _content(text: str, caps: TemplateCapabilities) -> object:
    return [{"type": "text", "text": text}] if caps.content_parts else text
