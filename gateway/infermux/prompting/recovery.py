"""Parses the tool calls and reasoning that an upstream server left in its text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import structs

from infermux.core.events import Event, Finish, TextDelta, ToolCall
from infermux.core.request import Request
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.syntax import ToolSyntax


async def recover_markup(
    events: AsyncGenerator[Event, None], syntax: type[ToolSyntax], request: Request
) -> AsyncGenerator[Event, None]:
    tools = request.tools if request.tool_choice.mode != "none" else ()
    parser = OutputParser(syntax, tools, prefilled=bool(request.prefill))
    called = False
    async with aclosing(events):
        async for event in events:
            found: list[Event] = [event]
            if isinstance(event, TextDelta):
                found = parser.feed(event.text)
                if event.logprobs:
                    found.append(TextDelta("", event.logprobs))
            elif isinstance(event, Finish):
                found = [*parser.finish(event.reason == "length"), event]
            for each in found:
                if isinstance(each, ToolCall):
                    # A server that did not parse the calls cannot have limited them to one.
                    if called and not request.tool_choice.parallel:
                        continue
                    called = True
                if called and isinstance(each, Finish) and each.reason == "stop":
                    each = structs.replace(each, reason="tool_calls")
                yield each
