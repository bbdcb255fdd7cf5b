"""Transcription with Whisper."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.sdk import (
    InvalidRequest,
    Segment,
    TaskBackend,
    Tokenizer,
    Transcribe,
    Transcript,
    did_you_mean,
    quote,
    samples,
)

_RATE = 16_000
# Audio goes in stretches, so that a long recording can be abandoned and never holds the GIL.
_STRETCH, _SEARCH, _PAUSE = 120 * _RATE, 10 * _RATE, _RATE // 5
# Whisper hears words in silence.
_SILENCE = 0.001
# Half of the decoder's window, less its own markers.
_PROMPT_TOKENS = 220


class Whisper(TaskBackend):
    def __init__(self, pipeline: Any, tokenizer: Tokenizer) -> None:
        self._pipeline = pipeline
        self._tokenizer = tokenizer

    def transcribe(self, task: Transcribe, abandoned: threading.Event) -> Transcript:
        config = self._config(task)
        language, segments = task.language, []
        for start, audio in _stretches(samples(task.audio, _RATE)):
            if abandoned.is_set():
                break
            if np.abs(audio).max(initial=0) < _SILENCE:
                continue
            result = self._pipeline.generate(audio.tolist(), config)
            language = language or result.language.strip("<|>")
            length = len(audio) / _RATE
            for chunk in result.chunks or ():
                # A segment that runs to the end of the audio has no end of its own.
                ends = chunk.start_ts, length if chunk.end_ts < 0 else chunk.end_ts
                first, last = (round(start + min(moment, length), 2) for moment in ends)
                segments.append(Segment(first, max(first, last), chunk.text))
        return Transcript("".join(segment.text for segment in segments), language, segments)

    def _config(self, task: Transcribe) -> Any:
        config = self._pipeline.get_generation_config()
        config.return_timestamps = True
        known = [name.strip("<|>") for name in config.lang_to_id] or ["en"]
        if task.language not in (None, *known):
            cause = f"This model doesn't know the language {quote(task.language or '')}."
            raise InvalidRequest(cause, did_you_mean("", known), param="language")
        if config.is_multilingual:
            config.task = "transcribe"
            config.language = task.language and f"<|{task.language}|>"
        if task.prompt:
            # It would read a marker in the prompt as its token.
            prompt = task.prompt.replace("<|", "< |")
            if len(self._tokenizer.encode(prompt)) > _PROMPT_TOKENS:
                cause = f"`prompt` is longer than {_PROMPT_TOKENS} tokens."
                raise InvalidRequest(cause, "Shorten it.", param="prompt")
            config.initial_prompt = prompt
        if task.temperature:
            config.do_sample, config.temperature = True, task.temperature
        return config

    def close(self) -> None:
        self._pipeline = None


def _stretches(audio: NDArray[np.float32]) -> Iterator[tuple[float, NDArray[np.float32]]]:
    """Each with its start in seconds, cut at the quietest moment near its end."""
    start = 0
    while len(audio) - start > _STRETCH + _SEARCH:
        near = audio[start + _STRETCH : start + _STRETCH + _SEARCH].reshape(-1, _PAUSE)
        end = start + _STRETCH + int(np.abs(near).sum(axis=1).argmin()) * _PAUSE + _PAUSE // 2
        yield start / _RATE, audio[start:end]
        start = end
    yield start / _RATE, audio[start:]
