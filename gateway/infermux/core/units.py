"""Sizes, durations and counts, as people write them."""

import math
import re
from collections.abc import Mapping

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _BYTES |= {f"{_letter}b": 1000**_power}
    _BYTES |= {_letter + suffix: 1024**_power for suffix in ("", "i", "ib")}

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_AMOUNT = re.compile(r"\s*(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*")


def _parse(value: object, units: Mapping[str, float], example: str, *, max_terms: int = 1) -> float:
    """Parse and add up numbers with units, such as "1h 30m"."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 <= value < math.inf:
            return value
    elif isinstance(value, str):
        text, position, total = value.lower(), 0, 0.0
        for _ in range(max_terms):
            match = _AMOUNT.match(text, position)
            # "1,500 GB" is one and a half in much of the world, so commas go only in bare counts.
            if not match or match[2] not in units or ("," in match[1] and match[2]):
                break
            total += float(match[1].replace(",", "")) * units[match[2]]
            position = match.end()
            if position == len(text):
                return total
    raise ValueError(f"{value!r} is not {example}")


class Size(int):
    """Bytes. "GB" is 10^9, and "GiB" or "G" is 2^30."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        return cls(_parse(value, _BYTES, 'a size such as "8GiB" or "1.5 GB"'))


class Duration(float):
    """Seconds. "never" is infinity."""

    @classmethod
    def parse(cls, value: object) -> "Duration":
        if isinstance(value, str) and value.strip().lower() == "never":
            return cls(math.inf)
        example = 'a duration such as "30s", "10m", "1h 30m" or "never"'
        return cls(_parse(value, {"": 1, **_SECONDS}, example, max_terms=4))


class Tokens(int):
    """A number of tokens. "32k" is 32,768."""

    @classmethod
    def parse(cls, value: object) -> "Tokens":
        example = 'a number of tokens such as 8192 or "32k"'
        count = _parse(value, {"": 1, "k": 1024, "m": 1024**2}, example)
        if not 1 <= count < 2**31 or count != int(count):
            raise ValueError(f"{value!r} is not {example}")
        return cls(count)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit != "GiB" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
