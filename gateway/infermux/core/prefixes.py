"""Comparing the starts of two prompts."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

# Begins the cache salt of a request that has `store: false`.
UNSTORED_SALT = "unstored:"
# The bits that mark a tagged token. No vocabulary has ids so large.
_TAG, _UNSTORED_TAG = 2**30, 2**29


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the prefix that two lists or two strings share."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def adapter_stamp(adapter: str) -> str:
    """Return a string that changes whenever the adapter's file does."""
    stat = Path(adapter).stat()
    return f"{adapter}:{stat.st_size}:{stat.st_mtime_ns}"


def tagged(tokens: Sequence[int], stamp: str | None, salt: str = "") -> list[int]:
    """Return a prompt's KV cache key: its tokens, with any stamp and salt hashed into the first.

    Adapters and tenants thus share no prefix, whether in a slot, a snapshot or a checkpoint.
    """
    stamp = (stamp or "") + salt
    if not (stamp and tokens):
        return list(tokens)
    digest = hashlib.blake2s(f"{tokens[0]}:{stamp}".encode(errors="replace"), digest_size=4)
    number = int.from_bytes(digest.digest())
    first = number >> 3 | _UNSTORED_TAG if salt.startswith(UNSTORED_SALT) else number >> 2 | _TAG
    return [first, *tokens[1:]]


def is_unstored(tokens: Sequence[int]) -> bool:
    """Whether these tagged tokens are of a request that has `store: false`."""
    return bool(tokens) and _UNSTORED_TAG <= tokens[0] < _TAG
