"""What the batching and the plain pipeline have in common."""

import itertools
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from infermux.sdk import (
    MEDIA_MARK,
    Job,
    JobQueue,
    Media,
    MediaTokens,
    Token,
    Tokenizer,
    Weights,
    content_token,
    encoder_pixels,
    invalid_schema,
)
from infermux.sdk.unstable import ReplyWriter
from infermux_plugins.openvino import schemas
from infermux_plugins.openvino.support import takes_only_text
from infermux_plugins.openvino.vision import image_counter

# When a schema allows no token at all, OpenVINO writes token 0 for ever.
_STUCK_TOKENS = [0] * 16


class Streamer(genai.StreamerBase):  # type: ignore[misc]
    """Passes new tokens to a callback, which returns False to cancel the generation."""

    def __init__(self, on_tokens: Callable[[list[int]], bool]) -> None:
        super().__init__()
        self._on_tokens = on_tokens

    def write(self, tokens: int | list[int]) -> Any:
        more = self._on_tokens(tokens if isinstance(tokens, list) else [tokens])
        return genai.StreamingStatus.RUNNING if more else genai.StreamingStatus.CANCEL

    def end(self) -> None:
        pass


class PromptFormatter:
    """Converts a prompt to what a pipeline takes: token ids, or text for a vision-language model.

    Tokens come from our tokenizer where possible. OpenVINO's holds the GIL, and the one that it
    builds from a GGUF silently drops everything after 8,192 tokens.
    """

    def __init__(self, pipeline: Any, tokenizer: Tokenizer, weights: Weights) -> None:
        only_text = takes_only_text(weights)
        self.count_image = image_counter(weights.path) if only_text else None
        self.tokenizer = tokenizer
        self.only_text = only_text
        self._auto_bos_text = ""
        # If the pipeline adds a BOS token by itself, the text must not have one as well.
        first = pipeline.get_tokenizer().encode("a").input_ids.data[0][0] if only_text else -1
        if first == tokenizer.vocabulary.bos:
            self._auto_bos_text = tokenizer.piece(int(first)).decode()

    def prompt(self, tokens: list[int], text: str) -> Any:
        if not self.only_text:
            return openvino.Tensor(np.array([tokens], np.int64))
        # OpenVINO would read such a tag in a user's text as an image placeholder.
        text = re.sub("<(?=ov_genai_)", "< ", text.removeprefix(self._auto_bos_text))
        numbers = itertools.count()
        return re.sub(MEDIA_MARK, lambda _: f"<ov_genai_image_{next(numbers)}>", text)


class PipelineRequest:
    """A job in the form that a pipeline takes, and the tokens that it has generated."""

    def __init__(self, job: Job, formatter: PromptFormatter, config: Any) -> None:
        self.job = job
        self.config = config
        self.prompt = formatter.prompt(job.tokens, job.text)
        self.images = [openvino.Tensor(encoder_pixels(media)[None]) for media in job.media]
        self.generated: list[int] = []
        self._tokenizer = formatter.tokenizer
        self.reply = ReplyWriter(job, formatter.tokenizer, self._check_schema)

    @property
    def is_over(self) -> bool:
        return self.job.cancelled or self.reply.has_ended

    def write(self, token: int, logprob: float | None = None) -> None:
        self.generated.append(token)
        if self.job.schema is not None and self.generated[-len(_STUCK_TOKENS) :] == _STUCK_TOKENS:
            self.reply.fail(invalid_schema("OpenVINO cannot spell one of its characters as bytes"))
        self.reply.write(Token(token, logprob))

    def _check_schema(self) -> None:
        if self.job.schema is not None:
            ends = self._tokenizer.vocabulary.ends
            pieces = (self._tokenizer.piece(token) for token in self.generated if token not in ends)
            if error := schemas.mismatch(self.job.schema, b"".join(pieces)):
                raise error


class PipelineBackend:
    def __init__(self, pipeline: Any, formatter: PromptFormatter) -> None:
        self._pipeline = pipeline
        self._formatter = formatter
        self.tokenizer = formatter.tokenizer
        self._queue: JobQueue[PipelineRequest] = JobQueue()
        self._schemas = schemas.SchemaChecker()

    def submit(self, job: Job) -> None:
        config = self._config(job)
        if job.schema is not None:
            job.schema = job.schema if job.strict else schemas.without_ignored(job.schema)
            self._schemas.check(job.schema)
            config.structured_output_config = schemas.output_config(job.schema)
        self._queue.put(PipelineRequest(job, self._formatter, config))

    def media_tokens(self, media: Media) -> MediaTokens:
        assert self._formatter.count_image
        count = self._formatter.count_image(*encoder_pixels(media).shape[:2])
        return MediaTokens([content_token(media)] * count, count)

    def stop(self) -> None:
        self._queue.close()

    def close(self) -> None:
        self._queue.waiting.clear()
        self._schemas.close()
        self._pipeline = None

    def _config(self, job: Job) -> Any:
        settings, config = job.sampling, genai.GenerationConfig()
        config.apply_chat_template = False
        config.max_new_tokens = job.max_tokens
        config.stop_token_ids = set(self.tokenizer.vocabulary.ends)
        # OpenVINO masks the end tokens until the reply has this many tokens.
        config.min_new_tokens = job.max_tokens if job.ignore_eos and job.schema is None else 0
        config.logprobs = int(job.logprobs is not None)
        config.presence_penalty = settings.presence_penalty or 0.0
        config.frequency_penalty = settings.frequency_penalty or 0.0
        config.repetition_penalty = settings.repetition_penalty or 1.0
        config.do_sample = not job.is_greedy
        if config.do_sample:
            config.temperature, config.top_p = job.temperature, job.top_p
            config.min_p = settings.min_p or 0.0
            if 0 < (settings.top_k or 0) < self.tokenizer.vocabulary.size:
                config.top_k = settings.top_k
            # OpenVINO's default seed is fixed, which would make every reply to a prompt the same.
            seed = random.getrandbits(32) if settings.seed is None else settings.seed
            config.rng_seed = seed % 2**64
        return config
