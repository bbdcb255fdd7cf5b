"""Padding a short prefill, so that llama.cpp's flash attention on a CPU takes its quick path.

That attention works in tiles if a batch has at least `TILE_TOKENS`, and else one token at a time,
at about three times the cost. Deep in a conversation, a batch that is a little too short for a tile
takes longer than a whole one.
"""

TILE_TOKENS = 64
_TILED_COST = 1 / 3
# What one token's attention spends on one number of one cached token, one at a time, as a multiple
# of what the token spends on one weight. With AVX2 it is 18 for SmolLM2-135M and 28 for SmolLM3-3B.
_ATTENTION_TO_WEIGHT_COST = 20


def padding_for(num_tokens: int, depth: int, attention_width: int, num_weights: int) -> int:
    """Return how many tokens to add to a batch. `attention_width` is summed over the layers."""
    attention = _ATTENTION_TO_WEIGHT_COST * depth * attention_width / num_weights
    is_quicker = TILE_TOKENS * (1 + attention * _TILED_COST) < num_tokens * (1 + attention)
    return max(TILE_TOKENS - num_tokens, 0) if is_quicker else 0
