"""Continuous batching that leaves the GIL free.

The pipeline's `step()` holds the GIL, so a long prefill would freeze the whole gateway.
`generate()` releases it, and keeps stepping while any request is unfinished, including requests
that another thread adds meanwhile. So we call `generate()` on a dummy request, and add the real
requests to its batch. The call returns when the batch is empty.

`generate()` treats whatever is queued when it starts as its own input, so requests are added only
after its first token. A request that is added just as the call returns is queued again.

`add_request()` holds the GIL while it encodes images. So a request with images waits for the
current call to return, and is passed to the next call in place of the dummy request.
"""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openvino_genai as genai

from infermux.sdk import EngineFailed, InvalidRequest, Job, Placement, tagged
from infermux_plugins.openvino.backend import (
    PipelineBackend,
    PipelineRequest,
    PromptFormatter,
    Streamer,
)
from infermux_plugins.openvino.prefixes import PrefixTracker
from infermux_plugins.openvino.support import native_message

# KV cache blocks for the dummy request, beyond those of the context.
SPARE_BLOCKS = 2
_DUMMY_TOKENS = 12
# Handles are polled: a blocking read would wait for ever on a request that a failed step dropped.
_POLL_SECONDS = 0.003
_FAILURES_BEFORE_RELOAD = 3


class BatchingBackend(PipelineBackend):
    def __init__(
        self,
        pipeline: Any,
        formatter: PromptFormatter,
        placement: Placement,
        prefixes: PrefixTracker,
    ) -> None:
        super().__init__(pipeline, formatter)
        assert placement.context
        self._capacity = placement.context
        self._slots = placement.slots
        self._prefixes = prefixes
        self._handles: dict[PipelineRequest, Any] = {}
        # The unfinished request that `generate()` was given in place of the dummy one, if any.
        self._image_request: PipelineRequest | None = None
        # The tokens of finished image requests, passed from `generate()`'s thread to `_collect`.
        self._image_sequences: deque[list[int]] = deque()
        self._ids = itertools.count(1)  # `generate()` gives its own request the id 0.

    def submit(self, job: Job) -> None:
        if job.media and job.logprobs is not None:
            cause = "OpenVINO gives no logprobs for a prompt with images."
            raise InvalidRequest(cause, "Leave them out.", param="logprobs")
        super().submit(job)

    def run(self) -> None:
        failures = 0
        with ThreadPoolExecutor(1, "infermux-openvino") as executor:
            while self._queue.wait():
                error = self._run_batch(executor)
                failures = failures + 1 if error else 0
                if error and failures >= _FAILURES_BEFORE_RELOAD:
                    raise RuntimeError(native_message(error))

    def _run_batch(self, executor: ThreadPoolExecutor) -> BaseException | None:
        """Run one `generate()` call until its batch is empty. Return its error, if it failed."""
        stepping, admitted = threading.Event(), threading.Event()
        first = self._queue.waiting.popleft() if self._queue.waiting[0].images else None
        if first and first.job.cancelled:
            return None

        def on_tokens(tokens: list[int]) -> bool:
            stepping.set()
            if first:
                return self._stream_image_request(tokens)
            # The dummy request keeps the call open until real requests are in the batch.
            admitted.wait()
            return False

        if first:
            first.job.cached = self._prefixes.cached(_cache_key(first.job))
            self._image_request = first
            arguments: tuple[Any, ...] = [first.prompt], [first.images], [first.config]
        else:
            config = genai.GenerationConfig(max_new_tokens=_DUMMY_TOKENS, ignore_eos=True)
            config.apply_chat_template = False
            arguments = [self._formatter.prompt(self.tokenizer.encode("a"), "a")], [config]
        call = executor.submit(lambda: self._pipeline.generate(*arguments, Streamer(on_tokens)))
        call.add_done_callback(lambda _: stepping.set())
        try:
            stepping.wait()
            while not call.done():
                self._admit()
                admitted.set()
                self._collect()
                time.sleep(_POLL_SECONDS)
            self._collect()
        finally:
            admitted.set()
            unfinished = list(self._handles)
            for request in unfinished:
                self._handles.pop(request).cancel()
        error = call.exception()
        if self._image_request:
            cause = native_message(error) if error else "its cache is full"
            failure = EngineFailed(f"OpenVINO failed on an image: {cause}.", "Retry.")
            self._image_request.reply.fail(failure)
            self._image_request = None
        # Only cancelled requests remain, so these steps compute nothing.
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        for request in reversed(unfinished):
            if error or request.generated:
                cause = native_message(error) if error else "it was dropped"
                request.reply.fail(EngineFailed(f"OpenVINO failed in a step: {cause}.", "Retry."))
            else:
                self._queue.waiting.appendleft(request)
        return error

    def _stream_image_request(self, tokens: list[int]) -> bool:
        """Write the image request's new tokens. Return False once it has ended."""
        if (request := self._image_request) is None:
            return False
        for token in tokens:
            request.write(token)
            if request.is_over or self._queue.closed:
                self._image_request = None
                self._image_sequences.append(_cache_key(request.job) + request.generated[:-1])
                return False
        return True

    def _admit(self) -> None:
        waiting = self._queue.waiting
        while waiting and not self._queue.closed:
            request, first = waiting[0], self._image_request
            running = [*self._handles, *([first] if first else ())]
            held = sum(len(other.job.tokens) + len(other.generated) for other in running)
            full = len(running) >= self._slots or held + len(request.job.tokens) >= self._capacity
            if (request.images or (running and full)) and not request.job.cancelled:
                return
            waiting.popleft()
            if request.job.cancelled:
                continue
            request.job.cached = self._prefixes.cached(_cache_key(request.job))
            images: tuple[list[Any], ...] = ([],) if self._formatter.only_text else ()
            try:
                self._handles[request] = self._pipeline.add_request(
                    next(self._ids), request.prompt, *images, request.config
                )
            except RuntimeError as error:
                request.reply.fail(InvalidRequest(f"OpenVINO refused it: {native_message(error)}."))

    def _collect(self) -> None:
        while self._image_sequences:
            self._prefixes.add(self._image_sequences.popleft())
        for request, handle in list(self._handles.items()):
            # The status becomes FINISHED before the last token is queued, so use `finish_reason`.
            ended = False
            while handle.can_read():
                for output in handle.read().values():
                    if not request.generated:
                        self._prefixes.add(_cache_key(request.job))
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
                self._prefixes.add(_cache_key(request.job) + request.generated[:-1])


def _cache_key(job: Job) -> list[int]:
    """Return the salted prompt. OpenVINO's cache takes no salt, so this affects only hit counts."""
    return tagged(job.tokens, None, job.cache_salt)
