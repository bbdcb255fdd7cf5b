"""The generation step, which every token backend shares.

A backend that gets logits calls a `StepSampler` with them. A backend whose library samples for
itself passes each token, or its text, to a `ReplyWriter`. A `StepSampler` ends in a `ReplyWriter`
too, so the counting of tokens and the rules that end a reply are written only there.
"""

import math
from collections.abc import Callable

from infermux.core.errors import InfermuxError
from infermux.core.events import FinishReason
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Job, Token
from infermux.runtime.tokens.matchers import Matchers
from infermux.runtime.tokens.sampler import Logits, Sampler, not_a_number


class ReplyWriter:
    """Emits and counts one job's tokens, and ends its reply exactly once. Runs on any one thread.

    `check_whole` is called before a reply ends with "stop". If it raises, the job fails instead.
    """

    def __init__(
        self, job: Job, tokenizer: Tokenizer, check_whole: Callable[[], None] = lambda: None
    ) -> None:
        self._job = job
        self._end_tokens = tokenizer.vocabulary.ends
        self._check_whole = check_whole
        self.num_tokens = 0
        self.has_ended = False

    def write(self, token: Token) -> None:
        """Emit a token. The reply ends if that is an end token, or reaches `max_tokens`."""
        if self.has_ended:
            return
        if token.logprob is not None and math.isnan(token.logprob):
            self.fail(not_a_number())
            return
        self._job.emit(Token(token.id) if self._job.logprobs is None else token)
        self.num_tokens += 1
        if token.id in self._end_tokens:
            self.end("stop")
        elif self.num_tokens >= self._job.max_tokens:
            self.end("length")

    def write_text(self, text: str, num_tokens: int = 1) -> None:
        """Emit text from a library that gives no token ids. The backend must then call `end`."""
        num_tokens = max(min(num_tokens, self._job.max_tokens - self.num_tokens), 1)
        self._job.emit_text(text, num_tokens)
        self.num_tokens += num_tokens

    def end(self, reason: FinishReason | None = None) -> None:
        """End the reply, unless it has ended. With no `reason`, the count of tokens decides it."""
        if self.has_ended:
            return
        if reason is None:
            reason = "length" if self.num_tokens >= self._job.max_tokens else "stop"
        try:
            if reason == "stop":
                self._check_whole()
        except InfermuxError as error:
            self.fail(error)
        else:
            self.has_ended = True
            self._job.finish(reason)

    def fail(self, error: InfermuxError) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._job.fail(error.fresh())


class StepSampler:
    """Samples the tokens of one job, and writes them to its reply."""

    def __init__(self, job: Job, sampler: Sampler, tokenizer: Tokenizer) -> None:
        self._sampler = sampler
        self._vocabulary_size = tokenizer.vocabulary.size
        self._reply = ReplyWriter(job, tokenizer)
        self._thought_closer, job.limits_thinking = job.thought_closer, True
        if job.thought_closer:
            job.thought_closer.close_if_due()

    def forced_tokens(self) -> list[int]:
        """Return the next tokens, if a thought's limit or a schema has already decided them."""
        closer = self._thought_closer
        return list(closer.forced) if closer else self._sampler.forced_tokens()

    def __call__(self, logits: Logits) -> int | None:
        """Return the token to decode next, or None if the reply has ended or failed."""
        closer = self._thought_closer
        forced = closer.forced[0] if closer and closer.forced else None
        try:
            token = self._sampler.sample(_resized(logits, self._vocabulary_size), forced)
        except InfermuxError as error:
            self._reply.fail(error)
            return None
        self._reply.write(token)
        if self._reply.has_ended:
            return None
        if closer:
            closer.record(token.id)
        return token.id


class StepSamplers:
    """Creates each job's `StepSampler`. That blocks, while the job's schema is compiled."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._matchers = Matchers(tokenizer)

    def __call__(self, job: Job) -> StepSampler:
        matcher = None if job.schema is None else self._matchers(job.schema)
        return StepSampler(job, Sampler(job, matcher), self._tokenizer)


def _resized(logits: Logits, size: int) -> Logits:
    """Fit logits to the vocabulary: a model may pad its output, or lack tokens added later."""
    if len(logits) >= size:
        return logits[:size]
    import numpy as np

    return np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
