"""Choosing tokens from logits, for engines that leave that to their caller.

numpy is imported on use: it would be an eighth of an idle gateway's memory.
"""

from typing import TYPE_CHECKING, TypeAlias

from infermux.core.errors import InvalidRequest, quote
from infermux.runtime.tokens.job import Job, Token

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"
_GREEDY_BELOW = 1e-4


class Sampler:
    """The state of one reply. Applies bias, penalties, grammar, temperature and cut-offs."""

    def __init__(self, job: Job, matcher: "LLMatcher | None" = None) -> None:
        import numpy as np

        self._job = job
        self._matcher = matcher
        seed = job.sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._counts: dict[int, int] = {}
        self._prompt = None
        if job.sampling.repetition_penalty:
            self._prompt = np.unique(np.array([t for t in job.tokens if t >= 0], np.int64))

    def sample(self, logits: Logits) -> Token:
        """The next token. Its logprobs are the model's own, before any setting changed them."""
        import numpy as np

        token = self._choose(self._adjust(logits))
        self._counts[token] = self._counts.get(token, 0) + 1
        if self._matcher and not self._matcher.consume_token(token):
            raise self._grammar_error(self._matcher)
        if self._job.logprobs is None:
            return Token(token)
        shifted = logits - logits.max()
        logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
        top = _largest(logprobs, self._job.logprobs)
        return Token(
            token, float(logprobs[token]), tuple((int(t), float(logprobs[t])) for t in top)
        )

    def _adjust(self, logits: Logits) -> Logits:
        import numpy as np

        job, settings = self._job, self._job.sampling
        logits = logits.copy()
        if job.logit_bias:
            logits[list(job.logit_bias)] += np.fromiter(job.logit_bias.values(), np.float32)
        if self._prompt is not None and (penalty := settings.repetition_penalty):
            seen = np.concatenate((self._prompt, np.fromiter(self._counts, np.int64)))
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._counts and (settings.presence_penalty or settings.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            cost = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
            logits[list(self._counts)] -= cost
        if self._matcher:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                raise self._grammar_error(self._matcher)
            logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf
        return logits

    def _choose(self, logits: Logits) -> int:
        import numpy as np

        settings = self._job.sampling
        temperature = 1.0 if settings.temperature is None else settings.temperature
        if temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        if settings.top_k and settings.top_k > 0:
            tokens = _largest(logits, settings.top_k)
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        weights = np.exp((logits - logits.max()) / np.float32(temperature))
        if settings.min_p:
            kept = weights >= settings.min_p
            tokens, weights = tokens[kept], weights[kept]
        if settings.top_p is not None and settings.top_p < 1:
            total = float(weights.sum(dtype=np.float64))
            # Tokens this unlikely add up to less than the tail, so they need no sorting.
            likely = np.flatnonzero(weights >= min((1 - settings.top_p) * total / len(weights), 1))
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            reach = weights[likely].cumsum(dtype=np.float64)
            nucleus = likely[: np.searchsorted(reach, settings.top_p * total) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        edges = weights.cumsum(dtype=np.float64)
        at = np.searchsorted(edges, self._random.random() * edges[-1], side="right")
        return int(tokens[min(at, len(tokens) - 1)])

    @staticmethod
    def _grammar_error(matcher: "LLMatcher") -> InvalidRequest:
        return InvalidRequest(
            f"The schema became too complex to follow: {quote(matcher.get_error())}.",
            "Simplify it.",
            param="response_format",
        )


def _largest(values: Logits, count: int) -> "NDArray[np.intp]":
    """The indices of the `count` largest values, largest first."""
    import numpy as np

    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    top = np.argpartition(values, -count)[-count:]
    return top[np.argsort(-values[top], kind="stable")]
