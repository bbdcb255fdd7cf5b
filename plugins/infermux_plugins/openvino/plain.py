"""The plain pipeline, which an NPU needs: one request at a time, and no logprobs."""

from infermux.sdk import EngineFailed, InvalidRequest, Job
from infermux_plugins.openvino.backend import Backend, Streamer, Task
from infermux_plugins.openvino.support import native_message


class PlainBackend(Backend):
    def submit(self, job: Job) -> None:
        if job.logprobs is not None:
            raise InvalidRequest(
                "OpenVINO's plain pipeline gives no logprobs.", "Leave them out.", param="logprobs"
            )
        super().submit(job)

    def run(self) -> None:
        while self._queue.wait():
            task = self._queue.waiting.popleft()
            if not task.job.cancelled:
                self._generate(task)

    def _generate(self, task: Task) -> None:
        def on_tokens(tokens: list[int]) -> bool:
            for token in tokens:
                task.emit(token)
            return not (task.over or self._queue.closed)

        images = {"images": task.images} if task.images else {}
        try:
            self._pipeline.generate(
                task.prompt, generation_config=task.config, streamer=Streamer(on_tokens), **images
            )
        except RuntimeError as error:
            task.job.fail(EngineFailed(f"OpenVINO failed: {native_message(error)}.", "Retry."))
        else:
            if not self._queue.closed:
                self._finish(task)
