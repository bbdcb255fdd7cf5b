"""What happened to one request."""

import fnmatch
import random
import time

from msgspec import Struct, field

from infermux.core.events import Usage


def new_request_id() -> str:
    return f"{random.getrandbits(96):024x}"


class Caller(Struct, frozen=True):
    """Who sent a request: the name of their key, which is empty if they gave none."""

    name: str = ""
    models: tuple[str, ...] = ("*",)

    def may_use(self, model: str) -> bool:
        patterns = (pattern.casefold().replace("[", "[[]") for pattern in self.models)
        return any(fnmatch.fnmatchcase(model.casefold(), pattern) for pattern in patterns)


class Record(Struct, kw_only=True):
    """Filled in as the request goes. It holds nothing of the prompt."""

    api: str
    id: str = field(default_factory=new_request_id)
    caller: Caller = Caller()
    model: str = ""
    variant: str = ""
    engine: str = ""
    device: str = ""
    # "ok", "cancelled" or an error code.
    outcome: str = "ok"
    usage: Usage = Usage()
    audio_seconds: float = 0
    # A hash of each part of its prompt, and why an earlier turn's was read again, if it was.
    fingerprint: tuple[int, ...] = ()
    cache_miss: str | None = None
    # The kinds of hosted tool that it asked for.
    left_out: list[str] = []
    # Headers to pass on to a server.
    relay: dict[str, str] = {}
    # Moments on the monotonic clock.
    arrived: float = field(default_factory=time.monotonic)
    leased: float | None = None
    first_token: float | None = None
