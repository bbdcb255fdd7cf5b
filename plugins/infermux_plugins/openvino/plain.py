"""The plain pipeline, which an NPU needs: one request at a time, and no logprobs."""

from infermux.sdk import EngineFailed, InvalidRequest, Job
from infermux_plugins.openvino.backend import PipelineBackend, PipelineRequest, Streamer
from infermux_plugins.openvino.support import native_message


class PlainBackend(PipelineBackend):
    def submit(self, job: Job) -> None:
        if job.logprobs is not None:
            cause = "OpenVINO's plain pipeline gives no logprobs."
            raise InvalidRequest(cause, "Leave them out.", param="logprobs")
        super().submit(job)

    def run(self) -> None:
        while self._queue.wait():
            request = self._queue.waiting.popleft()
            if not request.job.cancelled:
                self._generate(request)

    def _generate(self, request: PipelineRequest) -> None:
        def on_tokens(tokens: list[int]) -> bool:
            for token in tokens:
                request.write(token)
            return not (request.is_over or self._queue.closed)

        images = {"images": request.images} if request.images else {}
        streamer = Streamer(on_tokens)
        try:
            self._pipeline.generate(
                request.prompt, generation_config=request.config, streamer=streamer, **images
            )
        except RuntimeError as error:
            request.reply.fail(EngineFailed(f"OpenVINO failed: {native_message(error)}.", "Retry."))
        else:
            if not self._queue.closed:
                request.reply.end()
