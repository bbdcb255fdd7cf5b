"""Rewrites messages into a form that a template accepts. Each step keeps the text in order."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from infermux.core.jsontools import deeper_than
from infermux.prompting.conversation.capabilities import TemplateCapabilities
from infermux.prompting.parsing.calls import call_id
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.parsing.values import MAX_DEPTH

# The only text that the gateway adds to a turn on anyone's behalf.
_FIRST_TURN = "Begin."
_AFTER_RESULT = "Understood."
_NO_RESULT = "(no result)"
# A sentence, not tags: given a result in tags, a small model repeats its call or echoes the tags.
_RESULT_FORMAT = "The {tool} returned this result:\n{text}\n\n{advice}"
_ADVICE = "Use the result to answer in a plain sentence. Call a tool only if more is needed."


@dataclass
class CallWithResult:
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass
class Turn:
    """One message. An assistant's turn also holds the results of its calls."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[CallWithResult] = field(default_factory=list)
    name: str | None = None
    # True for a system message or a result that became a user's turn. The next user turn joins it.
    joins_next: bool = False


def adapt_history(
    messages: Iterable[Mapping[str, Any]],
    caps: TemplateCapabilities,
    syntax: ToolSyntax,
    tool_prompt: str,
) -> list[Turn]:
    """Return the messages as turns, with only the roles and the order that `caps` allows."""
    turns = _to_turns(messages)
    if tool_prompt:
        if not turns or turns[0].role != "system":
            turns.insert(0, Turn("system"))
        turns[0].text = _paragraphs([turns[0].text, tool_prompt])
    if not caps.writes_calls:
        turns = list(_calls_as_text(turns, syntax, caps.keeps_tool_role or syntax.calls_in_text))
    if not caps.allows_empty_turns:
        turns = [turn for turn in turns if turn.role != "assistant" or turn.text or turn.calls]
    for at, turn in enumerate(turns):
        if turn.role == "system" and not (caps.allows_late_system if at else caps.allows_system):
            turn.role, turn.joins_next = "user", at == 0
    first = int(bool(turns) and turns[0].role == "system")
    if not caps.allows_any_start and (len(turns) == first or turns[first].role != "user"):
        turns.insert(first, Turn("user", _FIRST_TURN))
    return list(_split_turns(_merge_turns(turns, caps), caps))


def _to_turns(messages: Iterable[Mapping[str, Any]]) -> list[Turn]:
    """Convert messages to turns, and pair each tool result with its call."""
    turns: list[Turn] = []
    pending: dict[object, deque[CallWithResult]] = {}
    answered: list[CallWithResult] = []

    def close_round(last: bool) -> None:
        if not pending:
            return
        unanswered = [call for call in turns[-1].calls if call.result is None]
        # Many templates pair results with calls by position alone.
        turns[-1].calls = answered + unanswered
        if answered or not last:
            for call in unanswered:
                call.result = _NO_RESULT
        pending.clear()
        answered.clear()

    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        text = message.get("content") or ""
        if role == "tool" and (queue := pending.get(message.get("tool_call_id"))):
            answered.append(queue.popleft())
            answered[-1].result = text
            continue
        close_round(last=False)
        if role == "tool":
            turns.append(Turn("user", result_as_text(text), joins_next=True))
        elif role == "system" and len(turns) == 1 and turns[0].role == "system":
            turns[0].text = _paragraphs([turns[0].text, text])
        else:
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            turns.append(Turn(role, text, reasoning, name=message.get("name")))
            pending = defaultdict(deque)
            for item in message.get("tool_calls") or ():
                name, arguments = item["function"]["name"], item["function"]["arguments"]
                if isinstance(arguments, str):
                    arguments = parse_arguments(arguments)
                call = CallWithResult(name, arguments)
                turns[-1].calls.append(call)
                pending[item.get("id")].append(call)
    close_round(last=True)
    return turns


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse a past call's arguments. Broken ones are wrapped, so the conversation can go on."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": text}
    return {"arguments": text} if deeper_than(arguments, MAX_DEPTH) else arguments


def result_as_text(text: str, name: str = "") -> str:
    return _RESULT_FORMAT.format(tool=f"{name} tool".lstrip(), text=text, advice=_ADVICE)


def _calls_as_text(turns: list[Turn], syntax: ToolSyntax, keeps_role: bool) -> Iterator[Turn]:
    for turn in turns:
        written = syntax.write_all([(call.name, call.arguments) for call in turn.calls])
        yield replace(turn, text="\n".join(filter(None, [turn.text, written])), calls=[])
        for call in turn.calls:
            if call.result is not None and keeps_role:
                yield Turn("tool", call.result)
            elif call.result is not None:
                yield Turn("user", result_as_text(call.result, call.name), joins_next=True)


def _merge_turns(turns: list[Turn], caps: TemplateCapabilities) -> Iterator[Turn]:
    groups: list[list[Turn]] = []
    for turn in turns:
        last = groups[-1][-1] if groups else None
        # Some APIs send a call as a message of its own, after the text that precedes it.
        continues = bool(turn.calls) or not caps.allows_repeated_role
        if last and last.role == turn.role and not last.calls and (last.joins_next or continues):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    for group in groups:
        text = _paragraphs(turn.text for turn in group)
        reasoning = _paragraphs(turn.reasoning for turn in group)
        yield replace(group[0], text=text, reasoning=reasoning, calls=group[-1].calls)


def _split_turns(turns: Iterable[Turn], caps: TemplateCapabilities) -> Iterator[Turn]:
    """Split turns, or insert one, where the template cannot render them as they are."""
    after_result = False
    for turn in turns:
        if after_result and turn.role != "assistant" and not caps.allows_user_after_tool:
            yield Turn("assistant", _AFTER_RESULT)
        after_result = bool(turn.calls)
        if turn.calls and turn.text and caps.call_text == "apart":
            yield replace(turn, calls=[])
            turn = Turn("assistant", calls=turn.calls)
        if caps.allows_parallel_calls:
            yield turn
        else:
            yield replace(turn, calls=turn.calls[:1])
            yield from (Turn("assistant", calls=[call]) for call in turn.calls[1:])


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def to_messages(turns: Iterable[Turn], caps: TemplateCapabilities) -> list[dict[str, Any]]:
    """Convert turns to the message dicts that the template reads."""
    messages = []
    # Ids are made from positions: clients rewrite theirs, which would change the prompt.
    numbers = itertools.count()
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": _content(turn.text, caps)}
        messages.append(message)
        if turn.name:
            message["name"] = turn.name
        if turn.calls and not turn.text and caps.needs_null_content:
            message["content"] = None
        needs_reasoning = caps.needs_reasoning and turn.role == "assistant"
        if turn.reasoning and caps.reasoning_key == "content":
            thought = {"type": "thinking", "thinking": turn.reasoning}
            message["content"] = [thought, {"type": "text", "text": turn.text}]
        elif caps.reasoning_key and (turn.reasoning or needs_reasoning):
            message[caps.reasoning_key] = turn.reasoning
        for index, call in enumerate(turn.calls):
            number = next(numbers)
            count = index if caps.call_ids == "indexed" else number
            key = call_id(number) if caps.call_ids == "plain" else f"functions.{call.name}:{count}"
            arguments: object = call.arguments
            if caps.needs_arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            item = {"id": key, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(item)
            if call.result is not None:
                result = {"role": "tool", "content": _content(call.result, caps)}
                messages.append(result | {"tool_call_id": key, "name": call.name})
    return messages


def _content(text: str, caps: TemplateCapabilities) -> object:
    return [{"type": "text", "text": text}] if caps.needs_content_parts else text
