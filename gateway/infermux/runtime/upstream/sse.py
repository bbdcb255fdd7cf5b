"""Reading server-sent events."""

import codecs

from infermux.core.errors import EngineFailed

MAX_EVENT_BYTES = 64 * 2**20


class EventReader:
    """An incremental parser, which takes bytes split anywhere and returns each event's data."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._event_bytes = 0
        self._after_cr = False
        self._past_first_line = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        if lines and not self._past_first_line:
            self._past_first_line, lines[0] = True, lines[0].removeprefix(codecs.BOM_UTF8)
        if rest:
            self._line.append(rest)
        self._event_bytes += len(chunk)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b'{"error"'):
                # OVMS ends a stream that failed with its error alone, outside any event.
                self._data.append(line)
            elif not line:
                if self._data:
                    events.append(b"\n".join(self._data))
                    self._data.clear()
                self._event_bytes = len(rest)
        if self._event_bytes > MAX_EVENT_BYTES:
            raise EngineFailed("The server sent an event of over 64 MiB.", "Check its log.")
        return events

    def finish(self) -> list[bytes]:
        """Return the last event, if the server left out its closing blank line."""
        return self.feed(b"\n\n\n")
