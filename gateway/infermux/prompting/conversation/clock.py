"""The date that a template prints, held still for each conversation so that it stays cached."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

_REMEMBERED = 4096
# After so long a pause the cache is cold anyway, or this is a new conversation that begins alike.
_PAUSE = timedelta(hours=4)


class Clock:
    def __init__(self, now: Callable[[], datetime] = datetime.now) -> None:
        self._now = now
        self._seen: OrderedDict[int, tuple[date, datetime]] = OrderedDict()
        self._lock = threading.Lock()

    def day_of(self, messages: Sequence[Mapping[str, Any]]) -> date:
        """The day on which this conversation began. It is known by its first user message."""
        key = hash(next((str(m.get("content")) for m in messages if m["role"] == "user"), ""))
        now = self._now()
        with self._lock:
            day, last = self._seen.pop(key, (now.date(), now))
            if now - last > _PAUSE:
                day = now.date()
            self._seen[key] = day, now
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
        return day
