"""Continuous batching that leaves the GIL free.

The pipeline's `step()` holds the GIL, so a long prompt would freeze the whole gateway. `generate()`
releases it, and keeps stepping while any request is unfinished, including those that another thread
adds meanwhile. So each busy spell is one `generate()` call on a throwaway prompt, the primer, and
the real requests join it.

`generate()` takes whatever is queued when it begins for its own, so requests are added only once
the primer has made a token. One that is added just as `generate()` returns is left behind, and goes
into the next spell.
"""

import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import openvino_genai as genai

from infermux.sdk import EngineFailed, InvalidRequest, Placement
from infermux_plugins.openvino.backend import Backend, Inputs, Streamer, Task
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
        self._handles: dict[Task, Any] = {}
        self._ids = itertools.count(1)  # The primer is request 0.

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

        def hold_open(_: list[int]) -> bool:
            stepping.set()
            joined.wait()
            return False

        config = genai.GenerationConfig(max_new_tokens=_PRIMER_TOKENS, ignore_eos=True)
        config.apply_chat_template = False
        primer = self._inputs.prompt(self.tokenizer.encode("a"), "a")
        spell: Future[object] = stepper.submit(
            self._pipeline.generate, [primer], [config], Streamer(hold_open)
        )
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
            for task in left:
                self._handles.pop(task).cancel()
        error = spell.exception()
        # Only cancelled requests remain, so these steps compute nothing.
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        for task in reversed(left):
            if error or task.reply:
                cause = native_message(error) if isinstance(error, Exception) else "it was dropped"
                task.job.fail(EngineFailed(f"OpenVINO failed in a step: {cause}.", "Retry."))
            else:
                self._queue.waiting.appendleft(task)
        return error if isinstance(error, Exception) else None

    def _admit(self) -> None:
        waiting = self._queue.waiting
        while waiting and len(self._handles) < self._slots and not self._queue.closed:
            task = waiting[0]
            held = sum(len(other.job.tokens) + len(other.reply) for other in self._handles)
            if held and held + len(task.job.tokens) >= self._capacity and not task.job.cancelled:
                return
            waiting.popleft()
            if task.job.cancelled:
                continue
            task.job.cached = self._prefixes.cached(task.job.tokens)
            images: tuple[list[Any], ...] = ([],) if self._inputs.only_text else ()
            try:
                self._handles[task] = self._pipeline.add_request(
                    next(self._ids), task.prompt, *images, task.config
                )
            except RuntimeError as error:
                task.job.fail(InvalidRequest(f"OpenVINO refused it: {native_message(error)}."))

    def _collect(self) -> None:
        for task, handle in list(self._handles.items()):
            # The status turns to FINISHED before the last token is queued, so it cannot be the cue.
            ended = False
            while handle.can_read():
                for output in handle.read().values():
                    if not task.reply:
                        self._prefixes.add(task.job.tokens)
                    for pair in zip(output.generated_ids, output.generated_log_probs, strict=True):
                        task.emit(*pair)
                    ended = output.finish_reason != genai.GenerationFinishReason.NONE
            if handle.get_status() == genai.GenerationStatus.IGNORED:
                task.job.fail(EngineFailed("OpenVINO's cache is full.", "Raise `context`."))
            elif ended:
                self._finish(task)
            elif task.job.cancelled or self._queue.closed:
                handle.cancel()
            else:
                continue
            del self._handles[task]
            if task.reply:
                self._prefixes.add(task.job.tokens + task.reply[:-1])
