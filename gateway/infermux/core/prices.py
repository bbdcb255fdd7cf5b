"""What a variant's tokens cost."""

from typing import Annotated

from msgspec import Meta, Struct

from infermux.core.events import Usage

# An amount in the user's own currency. The upper bound keeps out infinity.
Money = Annotated[float, Meta(ge=0, le=10**12)]
_TOKENS_PER_PRICE = 1_000_000


class Price(Struct, frozen=True, kw_only=True):
    """The price of a million tokens of each kind."""

    input: Money = 0
    # None means the price of `input`.
    cached_input: Money | None = None
    output: Money = 0

    @property
    def highest(self) -> float:
        """The most that one token can cost. It is 0 for a variant that is free."""
        return max(self.input, self.cached_input or 0, self.output) / _TOKENS_PER_PRICE

    def cost_of(self, usage: Usage) -> float:
        cached = min(usage.cached, usage.prompt)
        cached_price = self.input if self.cached_input is None else self.cached_input
        prompt = (usage.prompt - cached) * self.input + cached * cached_price
        return (prompt + usage.completion * self.output) / _TOKENS_PER_PRICE
