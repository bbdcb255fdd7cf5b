"""A server that is nothing like OpenAI's, and says what it was sent."""

import asyncio
import sys

from aiohttp import WSMsgType, web


async def handle(request):
    if request.path == "/socket":
        socket = web.WebSocketResponse(protocols=["chat"])
        await socket.prepare(request)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4001)
            elif message.data == "header":
                await socket.send_bytes(dict(request.raw_headers)[b"x-note"])
            elif message.type is WSMsgType.TEXT:
                await socket.send_str(message.data.upper())
            else:
                await socket.send_bytes(message.data[::-1])
        return socket
    if request.path == "/moved":
        return web.Response(status=302, headers={"location": request.query["to"]})
    if request.path == "/page":
        return web.Response(text=request.query["html"], content_type="text/html")
    if request.path == "/endless":
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(b"first\n")
        await asyncio.Future()
    facts = {"method": request.method, "path": request.raw_path, "body": await request.text()}
    facts["headers"] = {name.lower(): value for name, value in request.headers.items()}
    own = {"access-control-allow-origin": "*", "service-worker-allowed": "/", "x-own": "1"}
    return web.json_response(facts, status=207, headers=own)


app = web.Application()
app.router.add_route("*", "/{path:.*}", handle)
place = sys.argv[1]
address = {"host": "127.0.0.1", "port": int(place)} if place.isdigit() else {"path": place}
web.run_app(app, **address, shutdown_timeout=0.01)
