"""Drawing from a softmax with cut-offs, without a sort and mostly without its exponentials.

A token is proposed by a cheap upper bound on its weight, and stands with the chance that makes up
the difference. It is in the nucleus if the tokens ahead of it weigh less than `top_p`. Otherwise
the nucleus lies among those, and the next is proposed from them alone. The distribution is exact.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# A search looks at the sums or maxima of blocks of this size, and then inside the few that count.
_BLOCK = 512
# A bound is from 1 to 1.0615 times its weight, before rounding.
_LEAST_RATIO, _MOST_RATIO = 0.999, 1.063


def draw(
    logits: Floats, temperature: float, min_p: float, top_p: float, random: np.random.Generator
) -> int | None:
    """An index, or None if no logit is a number."""
    if not len(logits) or not math.isfinite(highest := float(logits.max())):
        return None
    padded = _bounds(logits, highest, temperature)
    bounds, rows = padded[: len(logits)], padded.reshape(-1, _BLOCK)
    kept = logits >= highest + temperature * math.log(min_p) if min_p else None
    if kept is not None:
        bounds *= kept
    blocks = np.einsum("ij->i", rows)
    total = float(blocks.sum(dtype=np.float64))
    while True:
        row = _pick(blocks, random)
        at = row * _BLOCK + _pick(rows[row], random)
        weight = math.exp((float(logits[at]) - highest) / temperature)
        if random.random() * float(bounds[at]) >= weight * _LEAST_RATIO:
            continue
        if top_p >= 1:
            return at
        # Of two equal logits, the first is ahead.
        ahead = np.concatenate((logits[:at] >= logits[at], logits[at:] > logits[at]))
        bounds *= ahead
        blocks = np.einsum("ij->i", rows)
        mass = float(blocks.sum(dtype=np.float64))
        before, after = mass * (1 - top_p), (total - mass) * top_p
        if not mass or before * _MOST_RATIO < after * _LEAST_RATIO:
            return at
        if before * _LEAST_RATIO < after * _MOST_RATIO:
            # The bounds cannot tell.
            weights = np.exp((logits - highest) / np.float32(temperature))
            if weights[ahead].sum() < top_p * (weights if kept is None else weights[kept]).sum():
                return at


def _bounds(logits: Floats, highest: float, temperature: float) -> Floats:
    """In whole blocks. The bits (y + 127) * 2**23 are a float that joins powers of 2 by lines."""
    bits = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.int32)
    scaled = logits - highest
    scaled *= 2**23 / (temperature * math.log(2))
    scaled += 127 * 2**23
    bits[: len(logits)] = np.clip(scaled, 0, 127 * 2**23, out=scaled)
    return bits.view(np.float32)


def _pick(weights: Floats, random: np.random.Generator) -> int:
    edges = weights.cumsum(dtype=np.float64)
    at = np.searchsorted(edges, random.random() * edges[-1], side="right")
    return min(int(at), len(weights) - 1)


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first. None is of minus infinity."""
    if count == 0:
        return np.empty(0, np.intp)
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    least = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    top = np.flatnonzero(values >= least if least > -np.inf else values > -np.inf)
    if len(top) > count:
        cut = np.partition(values[top], -count)[-count]
        top = top[values[top] >= cut]
    return top[np.argsort(-values[top], kind="stable")[:count]]
