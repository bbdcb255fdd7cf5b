"""Lets a parser read streamed text as if all of it had arrived.

A reader is a generator, which yields when it needs more text. It never sees where the text was cut,
so its result cannot depend on that. It never backtracks, so its work is linear.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Read: TypeAlias = Generator[None, None, T]

_SPACE = re.compile(r"[ \t\r\n]*")


class Malformed(Exception):
    """What looked like a call is not one."""


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile a pattern for the markers, and one that also matches a partial marker at the end."""
    whole = [re.escape(marker) for marker in markers] or ["(?!)"]
    starts = sorted({marker[:n] for marker in markers for n in range(1, len(marker))})
    partial = [rf"{re.escape(start)}\Z" for start in starts]
    return re.compile("|".join(whole)), re.compile("|".join(whole + partial))


class Scanner:
    """Runs one reader. Among the markers given to a method, none may begin with another."""

    def __init__(self, reader: Callable[["Scanner"], Read[None]], start: int = 0) -> None:
        self._all_text = io.StringIO(newline="")
        self._start = self._window_start = start
        self._window = ""
        self._at = 0
        self._ended = False
        self._reader = reader(self)

    def feed(self, text: str) -> None:
        self._all_text.write(text)
        self._window_start += self._at
        self._window = self._window[self._at :] + text
        self._at = 0
        next(self._reader, None)

    def end(self) -> None:
        self._ended = True
        next(self._reader, None)

    @property
    def offset(self) -> int:
        return self._window_start + self._at

    def since(self, start: int, end: int | None = None) -> str:
        """Return the text from the offset `start` to `end`, or to the current offset."""
        self._all_text.seek(start - self._start)
        text = self._all_text.read((self.offset if end is None else end) - start)
        self._all_text.seek(0, io.SEEK_END)
        return text

    def until(self, *markers: str, sink: Callable[[str], None] | None = None) -> Read[str]:
        """Read through the first of `markers`, or to the end. What precedes it goes to `sink`."""
        whole, partial = _patterns(markers)
        while True:
            match = (whole if self._ended else partial).search(self._window, self._at)
            stop = match.start() if match else len(self._window)
            if sink and stop > self._at:
                sink(self._window[self._at : stop])
            if match and match[0] in markers:
                self._at = match.end()
                return match[0]
            self._at = stop
            if self._ended:
                return ""
            yield

    def peek(self, *markers: str) -> Read[str]:
        """Return the marker that comes next, without consuming it, or ""."""
        while True:
            left = len(self._window) - self._at
            possible = False
            for marker in markers:
                if self._window.startswith(marker, self._at):
                    return marker
                possible |= left < len(marker) and marker.startswith(self._window[self._at :])
            if self._ended or not possible:
                return ""
            yield

    def take(self, *markers: str) -> Read[str]:
        """Like `peek`, but consume the marker."""
        marker = yield from self.peek(*markers)
        self._at += len(marker)
        return marker

    def run(self, pattern: re.Pattern[str]) -> Read[str]:
        """Read all that `pattern` matches. It must be a repetition, which can resume anywhere."""
        start = self.offset
        while True:
            if match := pattern.match(self._window, self._at):
                self._at = match.end()
            if self._ended or self._at < len(self._window):
                return self.since(start) if self.offset > start else ""
            yield

    def space(self) -> Read[str]:
        return self.run(_SPACE)

    def accept(self, *markers: str) -> Read[str]:
        """Like `take`, after any white space."""
        yield from self.space()
        return (yield from self.take(*markers))

    def expect(self, *markers: str) -> Read[str]:
        """Like `accept`, but raise `Malformed` if no marker comes next."""
        if marker := (yield from self.accept(*markers)):
            return marker
        raise Malformed

    def character(self) -> Read[str]:
        if (yield from self.exhausted()):
            raise Malformed
        self._at += 1
        return self._window[self._at - 1]

    def exhausted(self) -> Read[bool]:
        while self._at == len(self._window) and not self._ended:
            yield
        return self._at == len(self._window)
