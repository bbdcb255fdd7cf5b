"""Checks on decoded JSON."""

from typing import Any

_CONTAINERS = frozenset({dict, list})


def deeper_than(value: object, limit: int) -> bool:
    """Whether objects and arrays nest more than `limit` deep."""
    level: list[Any] = [value] if type(value) in _CONTAINERS else []
    for _ in range(limit):
        if not level:
            return False
        level = [
            child
            for item in level
            for child in (item.values() if type(item) is dict else item)
            if type(child) in _CONTAINERS
        ]
    return bool(level)
