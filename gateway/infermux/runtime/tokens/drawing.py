"""Sampling from a softmax with min-p and top-p, without a sort and with few exponentials.

This is rejection sampling: a token is proposed by a cheap upper bound on its weight, and accepted
with probability weight / bound. The token is in the nucleus if those ranked ahead of it weigh less
than `top_p`. Otherwise the next is proposed from those alone. The distribution is exact.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# A search looks at the sums or maxima of blocks of this size, and then inside the few that count.
_BLOCK = 512
# A bound is from 1 to 1.0615 times its weight, before rounding.
_MIN_RATIO, _MAX_RATIO = 0.999, 1.063


def draw(
    logits: Floats, temperature: float, min_p: float, top_p: float, random: np.random.Generator
) -> int | None:
    """Return the sampled index, or None if the highest logit is not finite."""
    if not len(logits) or not math.isfinite(highest := float(logits.max())):
        return None
    padded = _weight_bounds(logits, highest, temperature)
    bounds, rows = padded[: len(logits)], padded.reshape(-1, _BLOCK)
    kept = logits >= highest + temperature * math.log(min_p) if min_p else None
    if kept is not None:
        bounds *= kept
    blocks = np.einsum("ij->i", rows)
    total = float(blocks.sum(dtype=np.float64))
    while True:
        row = _weighted_index(blocks, random)
        at = row * _BLOCK + _weighted_index(rows[row], random)
        weight = math.exp((float(logits[at]) - highest) / temperature)
        if random.random() * float(bounds[at]) >= weight * _MIN_RATIO:
            continue
        if top_p >= 1:
            return at
        # Of two equal logits, the first is ahead.
        ahead = np.concatenate((logits[:at] >= logits[at], logits[at:] > logits[at]))
        bounds *= ahead
        blocks = np.einsum("ij->i", rows)
        mass = float(blocks.sum(dtype=np.float64))
        before, after = mass * (1 - top_p), (total - mass) * top_p
        if not mass or before * _MAX_RATIO < after * _MIN_RATIO:
            return at
        if before * _MIN_RATIO < after * _MAX_RATIO:
            # The bounds are too close to decide, so compute the exact weights.
            weights = np.exp((logits - highest) / np.float32(temperature))
            if weights[ahead].sum() < top_p * (weights if kept is None else weights[kept]).sum():
                return at


def _weight_bounds(logits: Floats, highest: float, temperature: float) -> Floats:
    """Return an upper bound on each weight, padded to whole blocks."""
    bits = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.int32)
    scaled = logits - highest
    # Read as a float, the integer (y + 127) * 2**23 is a piecewise linear bound on 2**y.
    scaled *= 2**23 / (temperature * math.log(2))
    scaled += 127 * 2**23
    bits[: len(logits)] = np.clip(scaled, 0, 127 * 2**23, out=scaled)
    return bits.view(np.float32)


def _weighted_index(weights: Floats, random: np.random.Generator) -> int:
    edges = weights.cumsum(dtype=np.float64)
    at = np.searchsorted(edges, random.random() * edges[-1], side="right")
    return min(int(at), len(weights) - 1)


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` largest values, largest first, leaving out any -inf."""
    if count == 0:
        return np.empty(0, np.intp)
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    threshold = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    top = np.flatnonzero(values >= threshold if threshold > -np.inf else values > -np.inf)
    if len(top) > count:
        cut = np.partition(values[top], -count)[-count]
        top = top[values[top] >= cut]
    return top[np.argsort(-values[top], kind="stable")[:count]]
