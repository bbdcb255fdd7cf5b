"""For engines that generate one reply at a time."""

from typing import Generic, TypeVar

from infermux.core.errors import EngineFailed, InfermuxError
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Job, JobQueue
from infermux.runtime.tokens.matchers import Matchers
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
        self._matchers = Matchers(tokenizer)

    def __call__(self, job: Job) -> StepSampler:
        matcher = None if job.schema is None else self._matchers(job.schema)
        return StepSampler(job, Sampler(job, matcher), self._tokenizer)
