"""What happened to one request."""

import fnmatch
import random
import re
import time

from msgspec import Struct, field

from infermux.core.events import Usage
from infermux.core.request import Priority


def new_request_id() -> str:
    return f"{random.getrandbits(96):024x}"


class Caller(Struct, frozen=True):
    """Who sent a request: the name of their key, which is empty if they gave none."""

    name: str = ""
    models: tuple[str, ...] = ("*",)
    # A hash of the key. An unnamed key's name is its position, which another may come to have.
    identity: bytes = b""
    # What its requests get unless they ask, and the most that they may ask for.
    priority: Priority = "normal"
    ceiling: Priority = "normal"

    def may_use(self, model: str) -> bool:
        patterns = (pattern.casefold().replace("[", "[[]") for pattern in self.models)
        return any(fnmatch.fnmatchcase(model.casefold(), pattern) for pattern in patterns)


class Record(Struct, kw_only=True):
    """Filled in as the request goes. It holds nothing of the prompt."""

    api: str
    id: str = field(default_factory=new_request_id)
    caller: Caller = Caller()
    model: str = ""
    priority: Priority = "normal"
    # Whether the client gets the reply as it is written.
    streamed: bool = False
    # How long its model is to stay loaded afterwards, in place of its `idle_timeout`.
    keep_alive: float | None = None
    variant: str = ""
    engine: str = ""
    device: str = ""
    # "ok", "cancelled" or an error code.
    outcome: str = "ok"
    usage: Usage = Usage()
    choices: int = 1
    audio_seconds: float = 0
    # A hash of each part of its prompt, and why an earlier turn's was prefilled again, if it was.
    fingerprint: tuple[int, ...] = ()
    cache_miss: str | None = None
    # What it asked for that nothing here can do, such as a kind of hosted tool.
    left_out: list[str] = []
    # Headers to pass on to a server.
    relay: dict[str, str] = {}
    # Moments on the monotonic clock.
    arrived: float = field(default_factory=time.monotonic)
    leased: float | None = None
    first_token: float | None = None
    # How much of the wait for a lease was its model loading.
    load_seconds: float = 0
    # The pieces of text so far, which stand in for its tokens until it has ended.
    pieces: int = 0
    # The error code of each variant that was ruled out, or that failed.
    passed_over: dict[str, str] = {}

    def leave_out(self, kind: str) -> str:
        """Note a kind of thing that the model is not given, and return its name as it is logged."""
        name = re.sub(r"\W", "?", kind[:40], flags=re.ASCII)
        if name not in self.left_out and len(self.left_out) < 8:
            self.left_out.append(name)
        return name

    def phases(self, now: float) -> dict[str, float | None]:
        """The seconds in all, and in each phase that it reached."""
        waited = (self.leased or now) - self.arrived - self.load_seconds
        found = {
            "seconds": now - self.arrived,
            "queue_seconds": max(waited, 0),
            "load_seconds": self.load_seconds,
            "prefill_seconds": self.leased and (self.first_token or now) - self.leased,
            "decode_seconds": self.first_token and now - self.first_token,
        }
        return {name: value and round(value, 3) for name, value in found.items()}
