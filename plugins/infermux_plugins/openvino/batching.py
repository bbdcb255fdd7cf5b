"""Continuous batching that leaves the GIL free.

The pipeline's `step()` holds the GIL, so a long prompt would freeze the whole gateway. `generate()`
releases it, and keeps stepping while any request is unfinished, including those that another thread
adds meanwhile. So each busy spell is one `generate()` call on a throwaway prompt, the primer, and
the real requests join it.

`generate()` takes whatever is queued when it begins for its own, so requests are added only once
the primer has made a token. One that is added just as `generate()` returns is left behind, and goes
into the next spell.

Adding a request holds the GIL while its images are encoded. So one with images waits for the spell
to end, and is itself the next one's primer.
"""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import openvino_genai as genai

from infermux.sdk import EngineFailed, InvalidRequest, Job, Placement, tagged
from infermux_plugins.openvino.backend import Backend, Inputs, PipelineRequest, Streamer
from infermux_plugins.openvino.prefixes import PrefixTracker
from infermux_plugins.openvino.support import native_message

# Cache blocks for the primer, beyond those of the context.
SPARE_BLOCKS = 2
_PRIMER_TOKENS = 12
# Handles are polled: a blocking read would wait for ever on a request that a failed step dropped.
_POLL_SECONDS = 0.003
_FAILURES_BEFORE_RELOAD = 3


class BatchingBackend(Backend):
    def __init__(
        self, pipeline: Any, inputs: Inputs, placement: Placement, prefixes: PrefixTracker
    ) -> None:
        super().__init__(pipeline, inputs)
        assert placement.context
        self._capacity = placement.context
        self._slots = placement.slots
        self._prefixes = prefixes
        self._handles: dict[PipelineRequest, Any] = {}
        # The primer, while it is a real request, and the tokens of those that have ended.
        self._first: PipelineRequest | None = None
        self._first_done: deque[list[int]] = deque()
        self._ids = itertools.count(1)  # The primer is request 0.

    def submit(self, job: Job) -> None:
        if job.media and job.logprobs is not None:
            cause = "OpenVINO gives no logprobs for a prompt with images."
            raise InvalidRequest(cause, "Leave them out.", param="logprobs")
        super().submit(job)

    def run(self) -> None:
        failures = 0
        with ThreadPoolExecutor(1, "infermux-openvino") as stepper:
            while self._queue.wait():
                error = self._spell(stepper)
                failures = failures + 1 if error else 0
                if error and failures >= _FAILURES_BEFORE_RELOAD:
                    raise RuntimeError(native_message(error))

    def _spell(self, stepper: ThreadPoolExecutor) -> Exception | None:
        """Serve until no request is left. Returns the error of a step that failed."""
        stepping, joined = threading.Event(), threading.Event()

        first = self._queue.waiting.popleft() if self._queue.waiting[0].images else None
        if first and first.job.cancelled:
            return None

        def hold_open(tokens: list[int]) -> bool:
            if first:
                stepping.set()
                return self._relay(first, tokens)
            stepping.set()
            joined.wait()
            return False

        config = genai.GenerationConfig(max_new_tokens=_PRIMER_TOKENS, ignore_eos=True)
        config.apply_chat_template = False
        primer = self._inputs.prompt(self.tokenizer.encode("a"), "a")
        work: tuple[Any, ...] = ([primer], [config])
        if first:
            first.job.cached = self._prefixes.cached(_known_as(first.job))
            self._first, work = first, ([first.prompt], [first.images], [first.config])
        spell: Future[object] = stepper.submit(self._pipeline.generate, *work, Streamer(hold_open))
        spell.add_done_callback(lambda _: stepping.set())
        try:
            stepping.wait()
            while not spell.done():
                self._admit()
                joined.set()
                self._collect()
                time.sleep(_POLL_SECONDS)
            self._collect()
        finally:
            joined.set()
            left = list(self._handles)
            for request in left:
                self._handles.pop(request).cancel()
        error = spell.exception()
        if self._first:
            cause = native_message(error) if isinstance(error, Exception) else "its cache is full"
            self._first.reply.fail(EngineFailed(f"OpenVINO failed on an image: {cause}.", "Retry."))
            self._first = None
        # Only cancelled requests remain, so these steps compute nothing.
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        for request in reversed(left):
            if error or request.generated:
                cause = native_message(error) if isinstance(error, Exception) else "it was dropped"
                request.reply.fail(EngineFailed(f"OpenVINO failed in a step: {cause}.", "Retry."))
            else:
                self._queue.waiting.appendleft(request)
        return error if isinstance(error, Exception) else None

    def _relay(self, request: PipelineRequest, tokens: list[int]) -> bool:
        """Pass on the tokens of a request that is the primer. Returns whether it goes on."""
        for token in tokens if self._first else ():
            request.write(token)
            if request.is_over or self._queue.closed:
                self._first = None
                self._first_done.append(_known_as(request.job) + request.generated[:-1])
                break
        return self._first is not None

    def _admit(self) -> None:
        waiting = self._queue.waiting
        while waiting and not self._queue.closed:
            request, first = waiting[0], self._first
            running = [*self._handles, *([first] if first else ())]
            held = sum(len(other.job.tokens) + len(other.generated) for other in running)
            full = len(running) >= self._slots or held + len(request.job.tokens) >= self._capacity
            if (request.images or (running and full)) and not request.job.cancelled:
                return
            waiting.popleft()
            if request.job.cancelled:
                continue
            request.job.cached = self._prefixes.cached(_known_as(request.job))
            images: tuple[list[Any], ...] = ([],) if self._inputs.only_text else ()
            try:
                self._handles[request] = self._pipeline.add_request(
                    next(self._ids), request.prompt, *images, request.config
                )
            except RuntimeError as error:
                request.reply.fail(InvalidRequest(f"OpenVINO refused it: {native_message(error)}."))

    def _collect(self) -> None:
        while self._first_done:
            self._prefixes.add(self._first_done.popleft())
        for request, handle in list(self._handles.items()):
            # The status turns to FINISHED before the last token is queued, so it cannot be the cue.
            ended = False
            while handle.can_read():
                for output in handle.read().values():
                    if not request.generated:
                        self._prefixes.add(_known_as(request.job))
                    for pair in zip(output.generated_ids, output.generated_log_probs, strict=True):
                        request.write(*pair)
                    ended = output.finish_reason != genai.GenerationFinishReason.NONE
            if handle.get_status() == genai.GenerationStatus.IGNORED:
                request.reply.fail(EngineFailed("OpenVINO's cache is full.", "Raise `context`."))
            elif ended:
                request.reply.end()
            elif request.is_over or self._queue.closed:
                handle.cancel()
            else:
                continue
            del self._handles[request]
            if request.generated:
                self._prefixes.add(_known_as(request.job) + request.generated[:-1])


def _known_as(job: Job) -> list[int]:
    """The pipeline's own cache takes no salt, so only the count of its hits is kept apart."""
    return tagged(job.tokens, None, job.cache_salt)
