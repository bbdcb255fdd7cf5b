"""An LRU cache of decoded media, keyed by content or by link. It is not thread-safe."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct

from infermux.core.errors import InfermuxError
from infermux.core.request import Media, Text

# Charged for every entry, so that the number of tiny entries is bounded too.
ENTRY_OVERHEAD_BYTES = 512
# How long a decoding error is cached. The decoder may only have been short of memory.
ERROR_TTL_SECONDS = 60


class Decoded(Struct, frozen=True):
    """The contents of one file: an image, a sound, or the text and images of a PDF or a video."""

    parts: tuple[Text | Media, ...]
    # The memory that the parts take once they are unpacked to pixels or samples.
    unpacked_bytes: int
    # What the file had that `parts` lacks, by the names used in `x-infermux-left-out`.
    left_out: tuple[str, ...] = ()


# Errors are cached too, since an agent sends a damaged file again with every turn.
DecodeResult = Decoded | InfermuxError


def held_bytes(parts: Iterable[Text | Media]) -> int:
    return sum(len(part.text if isinstance(part, Text) else part.data) for part in parts)


class _Alias(Struct, frozen=True):
    target: Hashable
    expires: float


class MediaCache:
    def __init__(self, capacity_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity_bytes = capacity_bytes
        self._clock = clock
        self._entries: OrderedDict[Hashable, DecodeResult | _Alias] = OrderedDict()
        self._used_bytes = 0

    def get(self, key: Hashable) -> DecodeResult | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        if not isinstance(entry, _Alias):
            return entry
        return self.get(entry.target) if self._clock() < entry.expires else None

    def put(self, key: Hashable, result: DecodeResult) -> None:
        if isinstance(result, InfermuxError):
            # Only aliases expire, so an error is stored behind one.
            error_key = (key, "error")
            self.alias(key, error_key, ERROR_TTL_SECONDS)
            key = error_key
        self._store(key, result)

    def alias(self, key: Hashable, target: Hashable, ttl_seconds: float) -> None:
        """Make `key` return the entry of `target`, until `ttl_seconds` have passed."""
        self._store(key, _Alias(target, self._clock() + ttl_seconds))

    def _store(self, key: Hashable, entry: DecodeResult | _Alias) -> None:
        if _entry_bytes(entry) > self._capacity_bytes:
            return
        if old := self._entries.pop(key, None):
            self._used_bytes -= _entry_bytes(old)
        self._entries[key] = entry
        self._used_bytes += _entry_bytes(entry)
        while self._used_bytes > self._capacity_bytes:
            self._used_bytes -= _entry_bytes(self._entries.popitem(last=False)[1])


def _entry_bytes(entry: DecodeResult | _Alias) -> int:
    return ENTRY_OVERHEAD_BYTES + held_bytes(entry.parts if isinstance(entry, Decoded) else ())
