"""For engines that generate one reply at a time."""

import threading
from typing import Any, Generic, TypeVar

from infermux.core.errors import EngineFailed, InfermuxError
from infermux.prompting.grammar import invalid_schema, json_grammar
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Job, JobQueue
from infermux.runtime.tokens.sampler import Logits, Sampler

T = TypeVar("T")


class SerialBackend(Generic[T]):
    """A `TokenBackend`, once it has a `tokenizer`, `prepare`, `serve` and `close`."""

    def __init__(self) -> None:
        self._queue: JobQueue[tuple[Job, T]] = JobQueue()

    def prepare(self, job: Job) -> T:
        """Check a job before its reply has started. Runs on another thread."""
        raise NotImplementedError

    def serve(self, job: Job, prepared: T) -> None:
        """An `InfermuxError` fails the job, and any other exception unloads the model."""
        raise NotImplementedError

    def wanted(self, job: Job) -> bool:
        return not (job.cancelled or self._queue.closed)

    def submit(self, job: Job) -> None:
        self._queue.put((job, self.prepare(job)))

    def run(self) -> None:
        while self._queue.wait():
            job, prepared = self._queue.waiting.popleft()
            try:
                if self.wanted(job):
                    self.serve(job, prepared)
            except InfermuxError as error:
                job.fail(error.fresh())
            # A job holds its media.
            del job, prepared

    def stop(self) -> None:
        self._queue.close()


class StepSampler:
    """Turns each step's logits into a token of one reply, and ends the reply."""

    def __init__(self, job: Job, sampler: Sampler, tokenizer: Tokenizer) -> None:
        self._job, self._sampler, self._vocabulary = job, sampler, tokenizer.vocabulary
        self._left = job.max_tokens

    def __call__(self, logits: Logits) -> int | None:
        """The token to decode next, or None if the reply is over."""
        # A model's rows are padded to a round number, or lack the tokens that were added later.
        size = self._vocabulary.size
        import numpy as np

        logits = np.pad(logits[:size], (0, max(size - len(logits), 0)), constant_values=-np.inf)
        if not np.isfinite(logits.max()):
            raise EngineFailed("The model's output is not a number.", "Use a wider data type.")
        token = self._sampler.sample(logits)
        self._job.emit(token)
        self._left -= 1
        ended = token.id in self._vocabulary.ends
        if ended or not self._left:
            self._job.finish("stop" if ended else "length")
            return None
        return token.id


class StepSamplers:
    """Makes each job's `StepSampler`, held to the job's schema. Blocks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._for_grammars: Any = None
        self._building = threading.Lock()

    def __call__(self, job: Job) -> StepSampler:
        matcher = None
        if job.schema is not None:
            from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

            grammar = json_grammar(job.schema)
            with self._building:
                if self._for_grammars is None:
                    wrapped = TokenizerWrapper(_Spellings(self._tokenizer))
                    ends = sorted(self._tokenizer.vocabulary.ends)
                    self._for_grammars = LLTokenizer(wrapped, eos_token=ends or None)
            matcher = LLMatcher(self._for_grammars, grammar, log_level=0)
            if matcher.is_error():
                raise invalid_schema(matcher.get_error())
        return StepSampler(job, Sampler(job, matcher), self._tokenizer)


class _Spellings:
    """A tokenizer as llguidance reads one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary, self._encode = tokenizer.vocabulary, tokenizer.encode
        self.tokens = [tokenizer.piece(token) for token in range(vocabulary.size)]
        self.bos_token_id = vocabulary.bos
        self.eos_token_id = min(vocabulary.ends, default=0)
        control = {marker.encode() for marker in vocabulary.control}
        self.special_token_ids = [
            token
            for token, piece in enumerate(self.tokens)
            if piece in control or token in vocabulary.ends
        ]
        self._newline = self._encode("\n")

    def __call__(self, text: str) -> list[int]:
        # SentencePiece puts a space before any text, so let a newline take it.
        led, skip = self._encode("\n" + text), len(self._newline)
        return led[skip:] if led[:skip] == self._newline else self._encode(text)
