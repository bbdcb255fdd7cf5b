"""An OpenAI-style server that costs almost nothing. It writes `max_tokens` words, 2 ms apart."""

import asyncio
import contextlib
import sys

import msgspec
import uvloop
from aiohttp import web

PAUSE_SECONDS = 0.002
USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}


class Asked(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1
    max_completion_tokens: int = 0


def reply(kind, finish=None, usage=None, **choice):
    choices = [{"index": 0, "finish_reason": finish, **choice}]
    fields = {"id": "chatcmpl-0", "object": kind, "created": 0, "model": "stub", "choices": choices}
    return msgspec.json.encode(fields | ({"usage": usage} if usage else {}))


def event(delta, *ending):
    return b"data: %b\n\n" % reply("chat.completion.chunk", *ending, delta=delta)


WHOLE = reply("chat.completion", "stop", USAGE, message={"role": "assistant", "content": "word"})
FIRST = event({"role": "assistant", "content": ""})
# LiteLLM ends a stream that keeps repeating one chunk.
WORDS = [event({"content": f" word{number}"}) for number in range(10)]
LAST = event({}, "stop", USAGE) + b"data: [DONE]\n\n"


async def chat(request):
    asked = msgspec.json.decode(await request.read(), type=Asked)
    if not asked.stream:
        return web.Response(body=WHOLE, content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(FIRST)
        for number in range(asked.max_completion_tokens or asked.max_tokens):
            await asyncio.sleep(PAUSE_SECONDS)
            await response.write(WORDS[number % 10])
        await response.write(LAST)
    return response


async def models(_):
    return web.json_response({"object": "list", "data": [{"id": "stub", "object": "model"}]})


app = web.Application(client_max_size=2**27)
app.router.add_post("/v1/chat/completions", chat)
for path in ("/v1/models", "/health"):
    app.router.add_get(path, models)
address = {"host": "127.0.0.1", "port": int(sys.argv[1]), "backlog": 2048}
web.run_app(app, **address, access_log=None, loop=uvloop.new_event_loop())
