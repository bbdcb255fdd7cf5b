"""Replies from Transformers, one at a time."""

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from infermux.sdk import (
    EngineFailed,
    InvalidModel,
    InvalidRequest,
    Job,
    JsonTokenizer,
    Media,
    MediaTokens,
    Placement,
    SerialBackend,
    StepSampler,
    StepSamplers,
    Variant,
    content_token,
    quote,
)
from infermux_plugins.transformers.loading import hub_options, load_model
from infermux_plugins.transformers.multimodal import MediaEncoders
from infermux_plugins.transformers.options import Options
from infermux_plugins.transformers.ranks import ParallelRunner
from infermux_plugins.transformers.runner import ModelRunner, RunRequest


class TransformersBackend(SerialBackend[StepSampler]):
    def __init__(self, variant: Variant, placement: Placement) -> None:
        super().__init__()
        options: Options = variant.options
        self.tokenizer = _load_tokenizer(variant)
        self._samplers = StepSamplers(self.tokenizer)
        self._encoders = MediaEncoders.of(variant)
        devices, threads = placement.devices, placement.threads
        self._runner: ModelRunner | ParallelRunner
        if (ranks := max(options.tensor_parallel, len(devices))) > 1:
            self._runner = ParallelRunner(variant, devices, ranks, max(threads // ranks, 1))
        else:
            model = load_model(variant, devices[0], threads)
            self._runner = ModelRunner(model, self._encoders, options.batch)

    def media_tokens(self, media: Media) -> MediaTokens:
        assert self._encoders
        size = len(self._encoders.columns(media)["input_ids"])
        return MediaTokens([content_token(media)] * size, size)

    def prepare(self, job: Job) -> StepSampler:
        if job.tokens[-1] < 0:
            raise InvalidRequest("The prompt ends with media.", "Add some text after it.")
        return self._samplers(job)

    def serve(self, job: Job, prepared: StepSampler) -> None:
        request = RunRequest(job.tokens, job.media, job.max_tokens, job.cache_salt)
        try:
            self._runner.run(request, _JobListener(self, job, prepared))
        except torch.OutOfMemoryError:
            cause = "The device ran out of memory."
            raise EngineFailed(cause, "Lower `context` or `options.batch`.") from None
        except (ValueError, IndexError, TypeError) as error:
            cause = f"Transformers failed: {type(error).__name__}: {quote(str(error), 400)}."
            raise EngineFailed(cause, "Change the request, or try another engine.") from None

    def close(self) -> None:
        self._runner.close()


class _JobListener:
    def __init__(self, backend: TransformersBackend, job: Job, sampler: StepSampler) -> None:
        self._backend, self._job, self._sampler = backend, job, sampler

    def on_prefill(self, cached: int) -> bool:
        self._job.cached = cached
        return self._backend.wanted(self._job)

    def on_logits(self, logits: NDArray[np.float32]) -> int | None:
        return self._sampler(logits) if self._backend.wanted(self._job) else None


def _load_tokenizer(variant: Variant) -> JsonTokenizer:
    assert variant.weights
    folder, settings = variant.weights.path, hub_options(variant.options)
    if (folder / "tokenizer.json").is_file():
        return JsonTokenizer(variant.weights)
    try:
        converted = transformers.AutoTokenizer.from_pretrained(folder, **settings)
        return JsonTokenizer(variant.weights, converted.backend_tokenizer.to_str())
    except (ImportError, ValueError, OSError, AttributeError) as error:
        cause = f"{folder} has no tokenizer.json, and none can be made: {quote(str(error), 300)}."
        raise InvalidModel(cause, "Copy one from a model with the same vocabulary.") from None
