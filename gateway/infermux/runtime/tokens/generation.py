"""One reply from a token-level engine, with `tool_choice` and `response_format` enforced.

The model generates unconstrained while its output is valid, so that it can reason, and can call a
tool in the syntax that it was trained on. Invalid output is discarded, and generated again by a
further job under a JSON schema, which every such engine can enforce.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.core.events import (
    Event,
    Finish,
    FinishReason,
    LoopOutcome,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCall,
    Usage,
    new_call_id,
)
from infermux.core.request import Request, Tool
from infermux.core.thinking import TRAILING_OFF
from infermux.prompting.grammar import json_grammar, matches_schema
from infermux.prompting.prompt import Prompt, Prompter
from infermux.prompting.schemas import normalize_schema, relax_schema
from infermux.prompting.stops import StopScanner
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.repetition import Loop, LoopDetector
from infermux.runtime.tokens.job import Token
from infermux.runtime.tokens.text import TextStream

Schema = dict[str, Any]
JobItems = AsyncGenerator[Token | Started | FinishReason, None]
# Takes a lead (text to append to the prompt), a token limit and a schema. Yields one job's items.
RunJob = Callable[[str, int, Schema | None], JobItems]
# What a model may leave between two calls, such as a comma or a second closing tag.
_STRAY_MARKUP = re.compile(r"(?:<[^<>\s]{0,24}+>?+|[^\w<]){0,32}+")


class Generation:
    def __init__(
        self,
        request: Request,
        prompter: Prompter,
        prompt: Prompt,
        tokenizer: Tokenizer,
        run: RunJob,
        room: int,
    ) -> None:
        self._request, self._prompter, self._run_job = request, prompter, run
        self._parser = prompter.parser(request, prompt)
        self._text = TextStream(tokenizer, request.stop)
        self._max_tokens = min(request.max_tokens or room, room)
        choice = request.tool_choice
        offered = request.tools if self._parser and choice.mode != "none" else ()
        self._tools = {tool.name: tool for tool in offered if choice.name in (None, tool.name)}
        self._call_required = choice.mode == "required" and bool(self._tools)
        self._finish_reason: FinishReason = "stop"
        self._num_tokens = self._num_calls = self._num_reasoning_tokens = 0
        # The unconstrained output, and how much of it is valid and kept.
        self._raw_text: list[str] = []
        self._num_chars = 0
        self._kept_chars = self._kept_tokens = 0
        self._is_complete = False
        # Whether the rest must be generated under a schema, and any tool that the model chose.
        self._must_constrain = False
        self._chosen_tool: Tool | None = None
        self._loops = LoopDetector(request)
        self._loop_outcome: LoopOutcome | None = None
        self._has_closed_thought = False
        # Where the repeats of a looping thought are in `_raw_text`. No later job is given them.
        self._repeats = range(0)
        self._num_backticks, self._text_after_call = 0, ""

    async def events(self) -> AsyncGenerator[Event, None]:
        """Yield `Started`, then the content."""
        request, parser = self._request, self._parser
        wanted = request.response_format
        thinks = parser and (parser.thinking or request.thinking or request.reasoning_effort)
        if not parser or (wanted and not (thinks or self._tools)):
            lead = parser.answering("") if parser else ""
            started = False
            async with aclosing(self._generate_answer(lead, first=True)) as events:
                async for event in events:
                    started = True
                    yield event
            if not started:
                # The lead filled the context window, so no job was started.
                yield Started()
            return
        if wanted or any(tool.strict for tool in self._tools.values()):
            await asyncio.to_thread(self._check_schemas)
        async with aclosing(self._generate_unconstrained()) as events:
            async for event in events:
                yield event
        if not self._must_constrain:
            return
        kept = self._without_repeats("".join(self._raw_text)[: self._kept_chars])
        self._num_tokens, self._finish_reason = self._kept_tokens, "stop"
        self._loops = LoopDetector(request)
        self._text.rest()
        self._text.skip()
        if self._chosen_tool or self._call_required:
            if call := await self._force_call(kept):
                self._num_calls += 1
                yield call
            return
        lead = kept + parser.answering(kept)
        async with aclosing(self._generate_answer(lead, first=False)) as events:
            async for event in events:
                yield event

    def finish(self, prompt: int, cached: int) -> Finish:
        stop = self._text.stops.found
        reason = "stop" if stop else self._finish_reason
        if self._num_calls and reason == "stop":
            reason = "tool_calls"
        reasoning = min(self._num_reasoning_tokens, self._num_tokens)
        usage = Usage(prompt, self._num_tokens, cached, reasoning)
        return Finish(reason, usage, stop, loop=self._loop_outcome)

    def _check_schemas(self) -> None:
        """Refuse a schema that cannot be enforced while that can still be an HTTP error."""
        if self._request.response_format:
            json_grammar(self._request.response_format.schema)
        for tool in self._tools.values():
            if tool.strict:
                json_grammar(_parameters(tool), tool.name)

    def _start_job(self, lead: str, schema: Schema | None) -> "aclosing[JobItems]":
        return aclosing(self._run_job(lead, self._max_tokens - self._num_tokens, schema))

    async def _generate_answer(self, lead: str, *, first: bool) -> AsyncGenerator[Event, None]:
        """Generate plain text, with no reasoning or tool calls to parse."""
        wanted, text = self._request.response_format, self._text
        async with self._start_job(lead, wanted.schema if wanted else None) as items:
            async for item in items:
                if isinstance(item, Token):
                    self._num_tokens += 1
                    for delta in text.show(piece := text.decode(item)):
                        yield delta
                    if text.stops.found:
                        return
                    if self._loops.feed(piece):
                        self._end_in_loop()
                        break
                elif not isinstance(item, Started):
                    self._finish_reason = item
                elif first:
                    yield item
        for delta in text.show(text.rest(), last=True):
            yield delta

    async def _generate_unconstrained(self) -> AsyncGenerator[Event, None]:
        parser, text = self._parser, self._text
        assert parser
        ends = StopScanner(parser.stops)
        lead: str | None = ""
        while lead is not None:
            loop = None
            async with self._start_job(lead, None) as items:
                async for item in items:
                    if isinstance(item, Token):
                        self._num_tokens += 1
                        piece = ends.feed(text.decode(item))
                        thought, events = parser.thinking, self._feed(piece)
                        self._num_reasoning_tokens += thought or parser.thinking
                        for event in self._accept_events(events):
                            yield event
                        if ends.found or self._should_stop():
                            break
                        if loop := self._loops.feed(piece, in_thought=parser.can_close_thought):
                            break
                    elif not isinstance(item, Started):
                        self._finish_reason = item
                    elif not lead:
                        yield item
            lead, events = None, []
            if self._must_close_thought(loop) and not (ends.found or self._tool_left_unread()):
                lead, events = self._close_thought(loop)
            elif loop:
                self._end_in_loop()
            for event in events:
                yield event
        if not self._should_stop():
            cut = self._finish_reason == "length"
            last = self._feed(ends.feed(text.rest()) + ends.finish())
            thinking = parser.thinking
            for event in self._accept_events([*last, *parser.finish(cut)]):
                yield event
            # A reply that loops, or reaches its token limit in a thought, is not generated again.
            is_final = self._loop_outcome == "ended" or (cut and thinking)
            if self._has_unmet_demand() and not is_final:
                self._must_constrain = True
            elif not (cut or self._should_stop()) and (tool := self._tool_left_unread()):
                # The broken call stays in the reply, for the model to copy its arguments from.
                self._must_constrain, self._chosen_tool = True, tool
                self._kept_chars, self._kept_tokens = self._num_chars, self._num_tokens
        for delta in text.show("", last=True):
            yield delta

    def _tool_left_unread(self) -> Tool | None:
        assert self._parser
        if self._num_calls or not self._tools:
            return None
        return self._tools.get(self._parser.unread_call("".join(self._raw_text)) or "")

    def _must_close_thought(self, loop: Loop | None) -> bool:
        """Whether a job that has ended left a thought open, by looping or by ending its turn."""
        assert self._parser
        may_go_on = not (self._has_closed_thought or self._should_stop())
        has_no_answer = self._finish_reason == "stop" and not self._has_unmet_demand()
        return may_go_on and self._parser.can_close_thought and (bool(loop) or has_no_answer)

    def _close_thought(self, loop: Loop | None) -> tuple[str, list[Event]]:
        """Return the lead of a job that goes on after the thought, and the events up to there."""
        assert self._parser
        self._has_closed_thought = True
        self._text.rest()
        written, closing = "".join(self._raw_text), TRAILING_OFF if loop else ""
        if loop:
            self._loop_outcome, self._loops = "thought_closed", LoopDetector(self._request)
            self._repeats = range(len(written) - loop.surplus, len(written))
        closing += self._parser.closing_thought(written + closing)
        return self._without_repeats(written + closing), self._accept_events(self._feed(closing))

    def _without_repeats(self, text: str) -> str:
        """A model that sees its thought's repeats tends to repeat itself in the answer too."""
        return text[: self._repeats.start] + text[self._repeats.stop :]

    def _end_in_loop(self) -> None:
        self._finish_reason, self._loop_outcome = "length", "ended"

    def _feed(self, text: str) -> list[Event]:
        assert self._parser
        self._raw_text.append(text)
        self._num_chars += len(text)
        return self._parser.feed(text)

    def _should_stop(self) -> bool:
        enough = self._num_calls and not self._request.tool_choice.parallel
        return bool(self._must_constrain or self._is_complete or self._text.stops.found or enough)

    def _has_unmet_demand(self) -> bool:
        """Return whether the reply still lacks a required call or a formatted answer."""
        return not self._num_calls and bool(self._call_required or self._request.response_format)

    def _accept_events(self, events: list[Event]) -> list[Event]:
        """Return the valid events. The first invalid one ends unconstrained generation."""
        assert self._parser
        accepted: list[Event] = []
        for event in events:
            if self._should_stop():
                break
            if isinstance(event, TextDelta):
                accepted += self._accept_text(event)
                continue
            accepted += self._text.show("", last=True)
            self._text.skip()
            if isinstance(event, ToolCall):
                if self._call_required and self._num_calls and event.name not in self._tools:
                    # The demand is met, and forcing this call would only repeat an earlier one.
                    self._is_complete = True
                    break
                if not self._is_valid_call(event):
                    self._must_constrain, self._chosen_tool = True, self._tools.get(event.name)
                    self._kept_chars = self._parser.call_offsets[self._num_calls]
                    break
                self._num_calls, self._text_after_call = self._num_calls + 1, ""
            self._kept_tokens = self._num_tokens
            # The token that ended the reasoning may hold more text, which is not yet accepted.
            if not isinstance(event, ReasoningDelta) or self._parser.thinking:
                self._kept_chars = self._num_chars
            accepted.append(event)
        return accepted

    def _accept_text(self, event: TextDelta) -> list[TextDelta]:
        assert self._parser
        broken = self._parser.broken_call
        is_quoted = self._num_backticks % 2
        if broken and broken.text is event and broken.name in self._tools and not is_quoted:
            self._must_constrain, self._chosen_tool = True, self._tools[broken.name]
            self._kept_chars = broken.offset
        elif self._num_calls:
            # Words after a call can only guess at its result, so the reply ends at them.
            self._text_after_call += event.text
            self._is_complete = not _STRAY_MARKUP.fullmatch(self._text_after_call)
        elif self._has_unmet_demand():
            self._must_constrain = bool(event.text.strip())
        else:
            self._num_backticks += event.text.count("`")
            self._kept_chars, self._kept_tokens = self._num_chars, self._num_tokens
            return self._text.show(event.text)
        return []

    def _is_valid_call(self, call: ToolCall) -> bool:
        if (tool := self._tools.get(call.name)) is None:
            return not self._call_required
        if tool.strict:
            return matches_schema(_parameters(tool), call.arguments, or_unsure=False)
        return not self._call_required or matches_schema(
            _parameters(tool), call.arguments, or_unsure=True
        )

    async def _force_call(self, kept: str) -> ToolCall | None:
        assert self._parser
        tool = self._chosen_tool or next(iter(self._tools.values()))
        if not self._chosen_tool and len(self._tools) > 1:
            lead = kept + self._parser.opening(None, kept).removesuffix('"')
            if (name := await self._generate_json(lead, {"enum": list(self._tools)})) is None:
                return None
            tool = self._tools[json.loads(name)]
        lead = kept + self._parser.opening(self._prompter.guarded(tool.name), kept)
        try:
            schema = _parameters(tool)
            schema = schema if tool.strict else await asyncio.to_thread(relax_schema, schema)
            arguments = await self._generate_json(lead, schema)
        except InvalidRequest:
            if tool.strict:
                raise
            # Only a strict tool promises a schema that can be enforced.
            arguments = await self._generate_json(lead, {"type": "object"})
        return None if arguments is None else ToolCall(new_call_id(), tool.name, arguments)

    async def _generate_json(self, lead: str, schema: Schema) -> str | None:
        """Return the JSON that the model generates after `lead`, or None if it is cut off."""
        pieces = []
        async with self._start_job(lead, schema) as items:
            async for item in items:
                if isinstance(item, Token):
                    pieces.append(self._text.decode(item))
                    if self._loops.feed(pieces[-1]):
                        self._end_in_loop()
                        break
                elif not isinstance(item, Started):
                    self._finish_reason = item
        self._num_tokens += len(pieces)
        return None if self._finish_reason == "length" else "".join(pieces).strip()


def _parameters(tool: Tool) -> Schema:
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return normalize_schema({"type": "object"} | tool.parameters)
