"""Memory caps for variants that ran out of memory on a card, kept between runs."""

import time
from collections.abc import Iterable

from msgspec import Struct

from infermux.core.devices import Device
from infermux.core.json_store import JsonStore, hash_key
from infermux.core.paths import state_dir
from infermux.fleet.measurements import VariantKey

# As in measurements.json, version 2 changed only how keys are made.
VERSION = 2
# Caps expire, because the cause may have been another program that no probe sees.
_EXPIRY_SECONDS = 7 * 24 * 3600


class _Shortfall(Struct):
    size: int
    until: float


class Shortfalls:
    """The methods block."""

    def __init__(self) -> None:
        self._store = JsonStore(state_dir("shortfalls.json"), VERSION, "cards", _Shortfall)

    def caps(self, variant: VariantKey, devices: Iterable[Device]) -> dict[str, int]:
        """Return the limits in bytes that have not expired, by device id."""
        caps = {}
        for device in devices:
            for key in (variant.v1, variant.current):
                found = self._store.entries.get(_key(key, device))
                if found and time.time() < found.until:
                    caps[device.id] = found.size
        return caps

    def note(self, variant: VariantKey, device: Device, size_bytes: int) -> None:
        shortfall = _Shortfall(size_bytes, time.time() + _EXPIRY_SECONDS)
        self._store.put(_key(variant.current, device), shortfall)


def _key(variant: str, device: Device) -> str:
    return hash_key(repr((variant, device.id, device.name, device.memory)))
