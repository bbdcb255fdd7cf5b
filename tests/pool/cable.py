"""A TCP proxy that can slow a link down, hold its traffic, or drop it without a word."""

import contextlib
import math
import queue
import socket
import threading
import time


class Cable:
    def __init__(self, target_port, *, round_trip_seconds=0, bits_per_second=math.inf):
        self._target = "127.0.0.1", target_port
        self._delay, self._bytes_per_second = round_trip_seconds / 2, bits_per_second / 8
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        # While this is clear, nothing passes in either direction, not even a close.
        self._is_whole = threading.Event()
        self.mend()

    def __enter__(self):
        _in_thread(self._accept)
        return self

    def __exit__(self, *_):
        self.mend()
        for one in self._sockets:
            _close(one)

    def cut(self):
        self._is_whole.clear()

    def cut_after(self, size):
        """Cut the cable once a connection has carried this many bytes in one direction."""
        self._most_bytes = size

    @property
    def is_cut(self):
        return not self._is_whole.is_set()

    def mend(self):
        self._most_bytes = math.inf
        self._is_whole.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_thread(self._connect, self._listener.accept()[0])

    def _connect(self, near):
        self._sockets.append(near)
        self._is_whole.wait()
        try:
            far = socket.create_connection(self._target)
        except OSError:
            _close(near)
            return
        self._sockets.append(far)
        for source, sink in ((near, far), (far, near)):
            with contextlib.suppress(OSError):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight = queue.Queue(64)
            _in_thread(self._read, source, in_flight)
            _in_thread(self._write, in_flight, sink)

    def _read(self, source, in_flight):
        carried, sent_at = 0, 0
        with contextlib.suppress(OSError):
            while data := source.recv(2**17):
                if (carried := carried + len(data)) > self._most_bytes:
                    self.cut()
                sent_at = max(sent_at, time.perf_counter()) + len(data) / self._bytes_per_second
                in_flight.put((sent_at + self._delay, data))
        in_flight.put((0, b""))

    def _write(self, in_flight, sink):
        while True:
            due, data = in_flight.get()
            time.sleep(max(due - time.perf_counter(), 0))
            self._is_whole.wait()
            if not data:
                _close(sink)
                return
            with contextlib.suppress(OSError):
                sink.sendall(data)


def _in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _close(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
