"""The most that a variant may put on a card whose memory it ran out of, kept between runs."""

import hashlib
import time
from collections.abc import Iterable

from msgspec import Struct

from infermux.core.devices import Device
from infermux.core.json_store import JsonStore
from infermux.core.paths import state_dir

VERSION = 1
# The cause may have been a program that no probe sees, so the whole card is tried again in time.
_SECONDS = 7 * 24 * 3600


class _Shortfall(Struct):
    size: int
    until: float


class Shortfalls:
    """By a variant's key in the measurements. Its methods block."""

    def __init__(self) -> None:
        self._store = JsonStore(state_dir("shortfalls.json"), VERSION, "cards", _Shortfall)

    def caps(self, variant: str, devices: Iterable[Device]) -> dict[str, int]:
        found = {device.id: self._store.entries.get(_key(variant, device)) for device in devices}
        return {name: one.size for name, one in found.items() if one and time.time() < one.until}

    def note(self, variant: str, device: Device, size: int) -> None:
        self._store.put(_key(variant, device), _Shortfall(size, time.time() + _SECONDS))


def _key(variant: str, device: Device) -> str:
    facts = variant, device.id, device.name, device.memory
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
