"""Earlier responses and their items, in memory, for the key that asked for them."""

from collections import OrderedDict
from typing import Any

import msgspec

from infermux.core.errors import InvalidRequest, quote
from infermux.core.record import Caller

# The size of an entry's own bookkeeping.
_OVERHEAD = 300


class Store:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()
        self._size = 0

    def put(self, caller: Caller, name: str, items: list[dict[str, Any]], budget: int) -> None:
        data = msgspec.json.encode(items)
        if len(data) + _OVERHEAD <= budget:
            self._entries[caller.identity, name] = data
            self._size += len(data) + _OVERHEAD
        while self._size > budget:
            self._size -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def get(self, caller: Caller, name: str, param: str) -> list[dict[str, Any]]:
        if (data := self._entries.get((caller.identity, name))) is None:
            raise InvalidRequest(
                f"{quote(name)} is not stored for this key. Only the latest responses are.",
                "Send the whole conversation in `input`, or raise `limits.stored_responses`.",
                param=param,
            )
        self._entries.move_to_end((caller.identity, name))
        return msgspec.json.decode(data, type=list[dict[str, Any]])

    def discard(self, caller: Caller, name: str) -> None:
        if (data := self._entries.pop((caller.identity, name), None)) is not None:
            self._size -= len(data) + _OVERHEAD
