"""Choosing tokens from logits, for engines that leave that to their caller.

numpy is imported on use: it would be an eighth of an idle gateway's memory.
"""

from typing import TYPE_CHECKING, TypeAlias

from infermux.core.errors import EngineFailed, InvalidRequest, quote
from infermux.runtime.tokens.job import Job, Token

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"


def not_a_number() -> EngineFailed:
    return EngineFailed(
        "The model's output is not a number.", "Check its weights, or use a wider data type."
    )


class Sampler:
    """Samples one job's tokens, applying bias, penalties, grammar, temperature and cut-offs."""

    def __init__(self, job: Job, matcher: "LLMatcher | None" = None) -> None:
        import numpy as np

        self._job = job
        self._matcher = matcher
        seed = job.sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._token_counts: dict[int, int] = {}
        self._prompt_tokens = None
        if job.sampling.repetition_penalty:
            self._prompt_tokens = np.unique(np.array([t for t in job.tokens if t >= 0], np.int64))

    def sample(self, logits: Logits, forced: int | None = None) -> Token:
        """Return the next token. Its logprobs are the model's own, before any setting applies."""
        import numpy as np

        from infermux.runtime.tokens.drawing import largest

        if not np.isfinite(logits.max()):
            raise not_a_number()
        token = self._choose(self._process_logits(logits)) if forced is None else forced
        self._token_counts[token] = self._token_counts.get(token, 0) + 1
        if self._matcher and not self._matcher.consume_token(token):
            raise self._grammar_error(self._matcher)
        if self._job.logprobs is None:
            return Token(token)
        highest = logits.max()
        total = highest + np.log(np.exp(logits - highest).sum())
        ids = [token, *largest(logits, self._job.logprobs).tolist()]
        chosen, *top = zip(ids, np.maximum(logits[ids] - total, -9999.0).tolist(), strict=True)
        return Token(*chosen, tuple(top))

    def forced_tokens(self) -> list[int]:
        """Return the next tokens, as far as the schema leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def _process_logits(self, logits: Logits) -> Logits:
        import numpy as np

        job, settings = self._job, self._job.sampling
        penalized = settings.presence_penalty or settings.frequency_penalty
        if job.logit_bias or penalized or self._matcher or self._prompt_tokens is not None:
            logits = logits.copy()
        if job.logit_bias:
            # For `ignore_eos`, this has a huge but finite negative bias on each end token.
            logits[list(job.logit_bias)] += np.fromiter(job.logit_bias.values(), np.float32)
        if self._prompt_tokens is not None and (penalty := settings.repetition_penalty):
            seen = np.concatenate((self._prompt_tokens, np.fromiter(self._token_counts, np.int64)))
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._token_counts and penalized:
            counts = np.fromiter(self._token_counts.values(), np.float32)
            cost = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
            logits[np.fromiter(self._token_counts, np.int64)] -= cost
        if self._matcher:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                raise self._grammar_error(self._matcher)
            forbidden = np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool)
            forbidden[8 * len(mask) :] = True
            np.putmask(logits, forbidden, -np.inf)
        return logits

    def _choose(self, logits: Logits) -> int:
        from infermux.runtime.tokens.drawing import draw, largest

        job, tokens = self._job, None
        if job.is_greedy:
            return int(logits.argmax())
        if 0 < (top_k := job.sampling.top_k or 0) < len(logits):
            logits = logits[tokens := largest(logits, top_k)]
        at = draw(logits, job.temperature, job.sampling.min_p or 0, job.top_p, self._random)
        if at is None:
            raise not_a_number()
        return at if tokens is None else int(tokens[at])

    @staticmethod
    def _grammar_error(matcher: "LLMatcher") -> InvalidRequest:
        return InvalidRequest(
            f"The schema became too complex to follow: {quote(matcher.get_error())}.",
            "Simplify it.",
            param="response_format",
        )
