"""One reply from a token-level engine, held to its tools and its format.

The model writes freely for as long as what it writes is allowed, so that it can think, and can call
a tool in the syntax that it was trained on. Where it strays, that part is thrown away and written
again under a JSON schema, which every such engine can enforce.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.core.events import (
    Event,
    Finish,
    FinishReason,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCall,
    Usage,
    new_call_id,
)
from infermux.core.request import Request, Tool
from infermux.prompting.grammar import fits, json_grammar
from infermux.prompting.prompt import Prompt, Prompter
from infermux.prompting.schemas import plain, relaxed
from infermux.prompting.stops import StopScanner
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Token
from infermux.runtime.tokens.text import TextStream

Schema = dict[str, Any]
# Continues the prompt and a lead, for at most so many tokens: `Started`, tokens, then a reason.
Run = Callable[[str, int, Schema | None], AsyncGenerator[Token | Started | FinishReason, None]]


class Generation:
    def __init__(
        self,
        request: Request,
        prompter: Prompter,
        prompt: Prompt,
        tokenizer: Tokenizer,
        run: Run,
        room: int,
    ) -> None:
        self._request, self._prompter, self._run = request, prompter, run
        self._parser = prompter.parser(request, prompt)
        self._text = TextStream(tokenizer, request.stop)
        self._cap = min(request.max_tokens or room, room)
        choice = request.tool_choice
        offered = request.tools if self._parser and choice.mode != "none" else ()
        self._tools = {tool.name: tool for tool in offered if choice.name in (None, tool.name)}
        self._required = choice.mode == "required" and bool(self._tools)
        self._reason: FinishReason = "stop"
        self._count = self._calls = self._reasoning = 0
        # What the model wrote freely, and how much of it may stand, in characters and in tokens.
        self._written: list[str] = []
        self._length = 0
        self._kept = (0, 0)
        # Set when the rest must be written under a schema, with the tool that the model chose.
        self._strayed = self._ended = False
        self._chosen: Tool | None = None

    async def events(self) -> AsyncGenerator[Event, None]:
        """`Started`, then the content."""
        request, parser = self._request, self._parser
        wanted = request.response_format
        thinks = parser and (parser.thinking or request.thinking or request.reasoning_effort)
        if not parser or (wanted and not (thinks or self._tools)):
            lead = parser.answering("") if parser else ""
            started = False
            async with aclosing(self._plain(lead, first=True)) as events:
                async for event in events:
                    started = True
                    yield event
            if not started:
                # The lead took the last of the window, so the engine was never asked.
                yield Started()
            return
        if wanted or any(tool.strict for tool in self._tools.values()):
            await asyncio.to_thread(self._check_schemas)
        async with aclosing(self._free()) as events:
            async for event in events:
                yield event
        if not self._strayed:
            return
        after = "".join(self._written)[: self._kept[0]]
        self._count, self._reason = self._kept[1], "stop"
        self._text.rest()
        self._text.skip()
        if self._chosen or self._required:
            if call := await self._forced_call(after):
                self._calls += 1
                yield call
            return
        async with aclosing(self._plain(after + parser.answering(after), first=False)) as events:
            async for event in events:
                yield event

    def finish(self, prompt: int, cached: int) -> Finish:
        stop = self._text.stops.found
        reason = "stop" if stop else self._reason
        if self._calls and reason == "stop":
            reason = "tool_calls"
        return Finish(
            reason, Usage(prompt, self._count, cached, min(self._reasoning, self._count)), stop
        )

    def _check_schemas(self) -> None:
        """Refuse a schema that cannot be enforced while that can still be an HTTP error."""
        if self._request.response_format:
            json_grammar(self._request.response_format.schema)
        for tool in self._tools.values():
            if tool.strict:
                json_grammar(_parameters(tool), tool.name)

    async def _plain(self, lead: str, *, first: bool) -> AsyncGenerator[Event, None]:
        """Text with no markup in it."""
        wanted, text = self._request.response_format, self._text
        run = self._run(lead, self._cap - self._count, wanted.schema if wanted else None)
        async with aclosing(run) as items:
            async for item in items:
                if isinstance(item, Token):
                    self._count += 1
                    for delta in text.show(text.decode(item)):
                        yield delta
                    if text.stops.found:
                        return
                elif not isinstance(item, Started):
                    self._reason = item
                elif first:
                    yield item
        for delta in text.show(text.rest(), last=True):
            yield delta

    async def _free(self) -> AsyncGenerator[Event, None]:
        parser, text = self._parser, self._text
        assert parser
        ends = StopScanner(parser.stops)
        async with aclosing(self._run("", self._cap, None)) as items:
            async for item in items:
                if isinstance(item, Started):
                    yield item
                elif not isinstance(item, Token):
                    self._reason = item
                else:
                    self._count += 1
                    thought, events = parser.thinking, self._feed(ends.feed(text.decode(item)))
                    self._reasoning += thought or parser.thinking
                    for event in self._vetted(events):
                        yield event
                    if ends.found or self._over():
                        break
        if not self._over():
            cut = self._reason == "length"
            last = self._feed(ends.feed(text.rest()) + ends.finish())
            thinking = parser.thinking
            for event in self._vetted([*last, *parser.finish(cut)]):
                yield event
            # A reply that is cut off inside a thought has used up its tokens fairly.
            if self._must_be_held() and not (cut and thinking):
                self._strayed = True
        for delta in text.show("", last=True):
            yield delta

    def _feed(self, text: str) -> list[Event]:
        assert self._parser
        self._written.append(text)
        self._length += len(text)
        return self._parser.feed(text)

    def _over(self) -> bool:
        enough = self._calls and not self._request.tool_choice.parallel
        return bool(self._strayed or self._ended or self._text.stops.found or enough)

    def _must_be_held(self) -> bool:
        """Whether the reply still owes a call or a formatted answer."""
        return not self._calls and bool(self._required or self._request.response_format)

    def _vetted(self, events: list[Event]) -> list[Event]:
        """The events that may stand. The first that may not ends the free writing."""
        assert self._parser
        passed: list[Event] = []
        for event in events:
            if self._over():
                break
            if isinstance(event, TextDelta):
                if not (self._required or self._request.response_format):
                    passed += self._text.show(event.text)
                    self._kept = (self._length, self._count)
                elif event.text.strip():
                    self._strayed = self._must_be_held()
                    # Words after a call are no part of what was asked for.
                    self._ended = not self._strayed
                continue
            passed += self._text.show("", last=True)
            self._text.skip()
            if isinstance(event, ToolCall):
                if self._required and self._calls and event.name not in self._tools:
                    # The demand is met, and forcing this call would only repeat an earlier one.
                    self._ended = True
                    break
                if not self._allows(event):
                    self._strayed, self._chosen = True, self._tools.get(event.name)
                    self._kept = (self._parser.call_offsets[self._calls], self._kept[1])
                    break
                self._calls += 1
            if not isinstance(event, ReasoningDelta) or self._parser.thinking:
                self._kept = (self._length, self._count)
            else:
                # The end of the thought came with it, and perhaps more.
                self._kept = (self._kept[0], self._count)
            passed.append(event)
        return passed

    def _allows(self, call: ToolCall) -> bool:
        if (tool := self._tools.get(call.name)) is None:
            return not self._required
        if tool.strict:
            return fits(_parameters(tool), call.arguments, or_unsure=False)
        return not self._required or fits(_parameters(tool), call.arguments, or_unsure=True)

    async def _forced_call(self, after: str) -> ToolCall | None:
        assert self._parser
        tool = self._chosen or next(iter(self._tools.values()))
        if not self._chosen and len(self._tools) > 1:
            lead = after + self._parser.opening(None, after).removesuffix('"')
            if (name := await self._json(lead, {"enum": list(self._tools)})) is None:
                return None
            tool = self._tools[json.loads(name)]
        lead = after + self._parser.opening(self._prompter.guarded(tool.name), after)
        try:
            schema = _parameters(tool)
            schema = schema if tool.strict else await asyncio.to_thread(relaxed, schema)
            arguments = await self._json(lead, schema)
        except InvalidRequest:
            if tool.strict:
                raise
            # Only a strict tool promises a schema that can be enforced.
            arguments = await self._json(lead, {"type": "object"})
        return None if arguments is None else ToolCall(new_call_id(), tool.name, arguments)

    async def _json(self, lead: str, schema: Schema) -> str | None:
        """The value that the model writes after `lead`, unless it runs out of tokens."""
        pieces = []
        async with aclosing(self._run(lead, self._cap - self._count, schema)) as items:
            async for item in items:
                if isinstance(item, Token):
                    pieces.append(self._text.decode(item))
                elif not isinstance(item, Started):
                    self._reason = item
        self._count += len(pieces)
        return None if self._reason == "length" else "".join(pieces).strip()


def _parameters(tool: Tool) -> Schema:
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return plain({"type": "object"} | tool.parameters)
