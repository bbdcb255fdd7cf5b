"""Keeping a model from writing the next turn of a tool loop itself."""

from msgspec import structs

from infermux.core.request import Request
from infermux.core.variant import Variant
from infermux.runtime.threads import in_background
from infermux.weights.metadata import token_ids

# After a tool's result, SmolLM3 may write this straight after its reasoning, and invent a turn.
_TURN_OPENERS = ("<|im_start|>",)
# OpenAI's value for a token that is never to be chosen.
_BANNED = -100.0


def may_ban_openers(request: Request, variant: Variant) -> bool:
    is_gguf = variant.weights is not None and variant.weights.format == "gguf"
    return bool(request.tools) and is_gguf and "logit_bias" in variant.capabilities.features


async def without_turn_openers(request: Request, variant: Variant) -> Request:
    """Ban the tokens that open a turn. The model can still spell one out in ordinary tokens."""
    weights = variant.weights
    assert weights
    tokens = await in_background(lambda: token_ids(weights, _TURN_OPENERS))
    bias = dict.fromkeys(tokens.values(), _BANNED) | request.logit_bias
    return structs.replace(request, logit_bias=bias)
