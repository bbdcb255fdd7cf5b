"""Noticing a request that has come back through other gateways."""

import hashlib
import re
import secrets

from infermux.core.errors import LoopDetected

_HOP = re.compile(r"\binfermux-[0-9a-f]{16}\b")
_MAX_HOPS = 16


class Hops:
    """A hop is a model on a gateway, since one model may validly forward to another on the same."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)

    def via(self, arrived_by: str, model: str) -> str:
        """Return the `Via` header to pass on, given the one that came in."""
        digest = hashlib.blake2s(model.encode(), digest_size=8, key=self._secret)
        own, hops = f"infermux-{digest.hexdigest()}", _HOP.findall(arrived_by)
        if own in hops or len(hops) >= _MAX_HOPS:
            raise LoopDetected(
                f"The request for {model} has come back to this gateway.",
                "Two models name each other's servers as their `source`. Correct one.",
            )
        return ", ".join(f"1.1 {hop}" for hop in (*hops, own))
