"""Requests take turns in llama-server's shared KV cache. tests/engines has the real server."""

import asyncio

import pytest

from infermux.sdk import (
    Finish,
    Message,
    ReasoningDelta,
    Request,
    Started,
    Text,
    TextDelta,
    Usage,
    request_body,
)
from infermux_plugins.llama_server.admission import ReplyPaused, SharedCache, with_resumption


def request(tokens, **more):
    return Request(model="m", prompt="x" * tokens, **more)


async def length(request):
    return len(request.prompt)


def test_a_request_waits_until_it_fits_and_is_not_overtaken():
    async def run():
        cache, order, leave = SharedCache(1000, length), [], asyncio.Event()

        async def hold(name, tokens):
            async with cache.room_for(request(tokens, max_tokens=10)):
                order.append(name)
                await leave.wait()

        sizes = {"first": 400, "second": 400, "long": 900, "short": 10}
        tasks = [asyncio.create_task(hold(*pair)) for pair in sizes.items()]
        for _ in range(10):
            await asyncio.sleep(0)
        assert order == ["first", "second"]
        leave.set()
        await asyncio.gather(*tasks)
        assert order == list(sizes)

    asyncio.run(run())


def test_the_newest_reply_leaves_a_cache_that_replies_have_outgrown():
    async def run():
        cache = SharedCache(1000, length)
        async with cache.room_for(request(100)) as old:
            async with cache.room_for(request(500, max_tokens=50)) as new:
                for claim in [new] * 40 + [old] * 300:
                    cache.count_chunk(claim)
                with pytest.raises(ReplyPaused):
                    cache.count_chunk(new)
            for _ in range(500):
                cache.count_chunk(old)

    asyncio.run(run())


def test_long_tool_calls_that_start_again_each_time_still_finish():
    chunks = []

    async def run():
        cache = SharedCache(1600, length)

        async def attempt(rest, min_tokens):
            async with cache.room_for(rest, min_tokens) as claim:
                for _ in range(1000):
                    chunks.append(await asyncio.sleep(0))
                    cache.count_chunk(claim)
            yield Finish("tool_calls")

        async def reply():
            return [event async for event in with_resumption(request(200), attempt)]

        return await asyncio.gather(*(reply() for _ in range(3)))

    assert asyncio.run(run()) == [[Finish("tool_calls")]] * 3
    assert len(chunks) < 2 * 3000


def test_a_reply_goes_on_from_where_it_was_stopped():
    bodies = []
    parts = [[ReasoningDelta("One")], [ReasoningDelta(" two"), TextDelta("A")], [TextDelta("B")]]

    async def attempt(rest, min_tokens):
        bodies.append(request_body(rest, "m") | {"max_tokens": rest.max_tokens})
        for event in (Started(), *parts[len(bodies) - 1]):
            yield event
        if len(bodies) < len(parts):
            raise ReplyPaused(1)
        yield Finish("stop", Usage(13, 1, 12))

    async def run():
        asked = Request(model="m", messages=(Message("user", (Text("Hi"),)),), max_tokens=9)
        return [event async for event in with_resumption(asked, attempt)]

    events = [event for part in parts for event in part]
    assert asyncio.run(run()) == [Started(), *events, Finish("stop", Usage(10, 4, 10))]
    so_far = {"role": "assistant", "reasoning_content": "One two", "content": "A"}
    last = bodies[-1]
    assert (last["messages"][1:], last["max_tokens"], last["continue_final_message"]) == (
        [so_far],
        6,
        True,
    )
