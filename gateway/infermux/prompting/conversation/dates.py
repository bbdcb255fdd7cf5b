"""Fixes the date that a template prints for each conversation, so that its prefix stays cached."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

_MAX_CONVERSATIONS = 4096
# After this long the KV cache is cold anyway, or this is a new conversation that begins alike.
_MAX_IDLE = timedelta(hours=4)


class ConversationDates:
    def __init__(self, now: Callable[[], datetime] = datetime.now) -> None:
        self._now = now
        self._seen: OrderedDict[int, tuple[date, datetime]] = OrderedDict()
        self._lock = threading.Lock()

    def day_of(self, messages: Sequence[Mapping[str, Any]]) -> date:
        """Return the day on which a conversation began. Its first user message identifies it."""
        key = hash(next((str(m.get("content")) for m in messages if m["role"] == "user"), ""))
        now = self._now()
        with self._lock:
            day, last_seen = self._seen.pop(key, (now.date(), now))
            if now - last_seen > _MAX_IDLE:
                day = now.date()
            self._seen[key] = day, now
            if len(self._seen) > _MAX_CONVERSATIONS:
                self._seen.popitem(last=False)
        return day
