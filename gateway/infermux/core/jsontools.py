"""Checks on decoded JSON."""


def deeper_than(value: object, limit: int) -> bool:
    """Whether objects and arrays nest more than `limit` deep."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
