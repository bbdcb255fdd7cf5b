"""Decoded media by its content, and what each fetched link held. For one thread only."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct

from infermux.core.errors import InfermuxError
from infermux.core.request import Media, Text

# So that a flood of tiny items is bounded too.
ENTRY_BYTES = 512
# A decoder may only have been short of memory.
REFUSAL_SECONDS = 60


class Decoded(Struct, frozen=True):
    media: Media
    # What its pixels or samples take in memory.
    size: int
    # What the file had besides, by the names that the client is told.
    left_out: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[Text | Media, ...]:
        return (self.media,)


class Extracted(Struct, frozen=True):
    """What a video or a document holds."""

    parts: tuple[Text | Media, ...]
    size: int
    left_out: tuple[str, ...] = ()


# A refusal is kept too, since an agent sends a damaged file again with every turn.
Result = Decoded | Extracted | InfermuxError


def held_bytes(parts: Iterable[Text | Media]) -> int:
    return sum(len(part.text if isinstance(part, Text) else part.data) for part in parts)


class _Pointer(Struct, frozen=True):
    content: Hashable
    expires: float


class Cache:
    """Holds up to `capacity` bytes, and drops the least recently used first."""

    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity = capacity
        self._clock = clock
        self._entries: OrderedDict[Hashable, Result | _Pointer] = OrderedDict()
        self._used = 0

    def get(self, key: Hashable) -> Result | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        if not isinstance(entry, _Pointer):
            return entry
        return self.get(entry.content) if self._clock() < entry.expires else None

    def put(self, content: Hashable, decoded: Result) -> None:
        if isinstance(decoded, InfermuxError):
            self.point(content, content := (content, "refusal"), REFUSAL_SECONDS)
        self._store(content, decoded)

    def point(self, link: Hashable, content: Hashable, seconds: float) -> None:
        """For this long, `link` stands for `content`."""
        self._store(link, _Pointer(content, self._clock() + seconds))

    def _store(self, key: Hashable, entry: Result | _Pointer) -> None:
        if _cost(entry) > self._capacity:
            return
        if old := self._entries.pop(key, None):
            self._used -= _cost(old)
        self._entries[key] = entry
        self._used += _cost(entry)
        while self._used > self._capacity:
            self._used -= _cost(self._entries.popitem(last=False)[1])


def _cost(entry: Result | _Pointer) -> int:
    return ENTRY_BYTES + held_bytes(getattr(entry, "parts", ()))
