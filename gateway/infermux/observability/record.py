"""What happened to one request."""

import random
import time

from msgspec import Struct, field

from infermux.core.events import Usage


def new_request_id() -> str:
    return f"{random.getrandbits(96):024x}"


class Record(Struct, kw_only=True):
    """Filled in as the request goes. Its text comes from the config, never from the request."""

    api: str
    id: str = field(default_factory=new_request_id)
    model: str = ""
    variant: str = ""
    engine: str = ""
    device: str = ""
    # "ok", "cancelled" or an error code.
    outcome: str = "ok"
    usage: Usage = Usage()
    audio_seconds: float = 0
    # Headers to pass on to a server.
    relay: dict[str, str] = {}
    # Moments on the monotonic clock.
    arrived: float = field(default_factory=time.monotonic)
    leased: float | None = None
    first_token: float | None = None
