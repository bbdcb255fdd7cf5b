"""For engines that generate one reply at a time."""

from typing import Generic, TypeVar

from infermux.core.errors import InfermuxError
from infermux.runtime.tokens.job import Job, JobQueue

T = TypeVar("T")


class SerialBackend(Generic[T]):
    """A `TokenBackend`. A subclass supplies `tokenizer`, `prepare`, `serve` and `close`."""

    def __init__(self) -> None:
        self._queue: JobQueue[tuple[Job, T]] = JobQueue()

    def prepare(self, job: Job) -> T:
        """Check a job before its reply has started. Runs on another thread."""
        raise NotImplementedError

    def serve(self, job: Job, prepared: T) -> None:
        """Generate a reply. An `InfermuxError` fails the job; any other unloads the model."""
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
            # Free the job's media before waiting for the next.
            del job, prepared

    def stop(self) -> None:
        self._queue.close()
