"""The rate of each key's requests, and of each address's guesses at a key."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from infermux.core.errors import RateLimited

# An address that has sent this many different wrong keys within a minute is slowed down.
FREE_GUESSES = 10
_FORGOTTEN_AFTER_SECONDS = 60
_SECONDS_PER_GUESS = 0.25
_MAX_WAITING_GUESSES = 8
_MAX_ADDRESSES = 4096
_MAX_KEYS_PER_ADDRESS = 64


class RequestRates:
    """A token bucket for each key that has `requests_per_minute`."""

    def __init__(self) -> None:
        # By key: the requests left in its bucket, and when that was computed.
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, key: str, per_minute: int, count: int = 1, paid: int = 0) -> None:
        now = time.monotonic()
        left, then = self._buckets.get(key, (per_minute, now))
        left = min(left + (now - then) * per_minute / 60, per_minute)
        if (short := count - paid - left) > 0:
            cause = f"This key is limited to {per_minute} requests a minute"
            remedy = "Lower `n`" if count > per_minute else "Wait"
            error = RateLimited(
                f"{cause}, and this counts as {count}." if count > 1 else f"{cause}.",
                f"{remedy}, or raise its `requests_per_minute`.",
            )
            error.headers = {"retry-after": str(min(math.ceil(short * 60 / per_minute), 60))}
            self._buckets[key] = left + paid, now
            raise error
        self._buckets[key] = left + paid - count, now


@dataclass
class _Address:
    # The key digests that the address has sent, oldest first. A repeat tells a guesser nothing.
    right_keys: dict[bytes, None] = field(default_factory=dict)
    wrong_keys: dict[bytes, None] = field(default_factory=dict)
    last_guess: float = -math.inf
    next_turn: float = 0.0


class KeyGuesses:
    """Slows down guessing, without locking out a client that shares the guesser's address.

    A key that the address has sent before is checked at once. A new one waits for its turn
    whether it is right or wrong, since an answer that came sooner would tell which it is.
    """

    def __init__(self) -> None:
        self._addresses: dict[str, _Address] = {}

    async def wait_for_turn(self, host: str, given: list[bytes]) -> bool:
        """Returns whether the keys had to wait. Raises if too many others are waiting."""
        address, now = self._addresses.get(host), time.monotonic()
        if address is None or len(address.wrong_keys) < FREE_GUESSES:
            return False
        if now > address.last_guess + _FORGOTTEN_AFTER_SECONDS:
            address.wrong_keys.clear()
            return False
        if all(key in address.right_keys or key in address.wrong_keys for key in given):
            return False
        turn = max(address.next_turn, now)
        if turn - now > _MAX_WAITING_GUESSES * _SECONDS_PER_GUESS:
            raise too_many_guesses()
        address.next_turn = turn + _SECONDS_PER_GUESS
        await asyncio.sleep(turn - now)
        return True

    def note(self, host: str, given: list[bytes], right: bytes) -> None:
        """Remember the keys that an address sent. `right` is the accepted key's digest, if any."""
        address = self._addresses.pop(host, None) or _Address()
        self._addresses[host] = address
        for key in given:
            known = address.right_keys if key == right else address.wrong_keys
            if key != right and key not in known:
                address.last_guess = time.monotonic()
            known[key] = None
            if len(known) > _MAX_KEYS_PER_ADDRESS:
                del known[next(iter(known))]
        if len(self._addresses) > _MAX_ADDRESSES:
            del self._addresses[next(iter(self._addresses))]


def too_many_guesses() -> RateLimited:
    error = RateLimited("This address has sent too many wrong keys.", "Check the key, and wait.")
    error.headers = {"retry-after": "2"}
    return error
