"""An HTTP connection that its user can read slowly, or drop, at a known point."""

import asyncio
import socket

import httptools


class Response:
    def __init__(self):
        self.status = None
        self.body = bytearray()
        self.complete = False
        # True if more followed in the same read: the 429 with which an idle connection is closed.
        self.is_followed = False
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self.is_followed = self.complete

    def on_headers_complete(self):
        self.status = self.status or self._parser.get_status_code()

    def on_body(self, data):
        if not self.complete:
            self.body += data

    def on_message_complete(self):
        self.complete = True


class Connection:
    def __init__(self, port, *, narrow=False):
        self._socket = socket.socket()
        if narrow:
            # Loopback would otherwise buffer megabytes, and the gateway would never have to wait.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        self._socket.connect(("127.0.0.1", port))
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()

    async def is_accepted(self, key=None):
        """Once it has shown a key, a flood of connections that have none seldom displaces it."""
        line, header = ("/api/version", f"x-api-key: {key}\r\n") if key else ("/health", "")
        try:
            head = f"GET {line} HTTP/1.1\r\nhost: a\r\n{header}\r\n"
            await self._loop.sock_sendall(self._socket, head.encode())
            await self.read(response := Response())
        except ConnectionError:
            return False
        return response.status == 200 and not response.is_followed

    async def send(self, path, data, kind, key, priority):
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        head += f"x-infermux-priority: {priority}\r\n"
        head += f"content-type: {kind}\r\ncontent-length: {len(data)}\r\n\r\n"
        await self._loop.sock_sendall(self._socket, head.encode() + data)

    async def read(self, response, pause=0):
        while not response.complete:
            if pause:
                await asyncio.sleep(pause)
            if not (data := await self._loop.sock_recv(self._socket, 2**16)):
                raise ConnectionError("the gateway hung up before its reply was complete")
            response.feed(data)

    def close(self):
        self._socket.close()
