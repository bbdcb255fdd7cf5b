"""How far a download has come."""

from msgspec import Struct


class Progress(Struct):
    """In bytes. The download's thread writes it, and anyone may read it."""

    done: int = 0
    total: int = 0
