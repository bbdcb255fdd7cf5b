"""Transcription and translation with Whisper."""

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
    Translate,
    did_you_mean,
    quote,
    samples,
)
from infermux_plugins.openvino.voice_activity import Detector, amplified, by_loudness, speech_spans

_RATE = 16_000
# Audio goes in stretches, so that a long recording can be abandoned and never holds the GIL.
_STRETCH, _SEARCH, _PAUSE = 120 * _RATE, 10 * _RATE, _RATE // 5
# With the search for a pause, a streamed one is within one window of 30 s.
_STREAMED = 20 * _RATE
# Whisper tells the language poorly from less speech than this.
_ENOUGH_FOR_A_LANGUAGE = 5 * _RATE
# Half of the decoder's window, less its own markers.
_PROMPT_TOKENS, _LONGEST_PROMPT = 220, 2**14


class Whisper(TaskBackend):
    def __init__(
        self, pipeline: Any, tokenizer: Tokenizer, detector: Detector | None, *, times_words: bool
    ) -> None:
        self._pipeline = pipeline
        self._tokenizer = tokenizer
        self._detector = detector
        self._times_words = times_words

    def transcripts(self, task: Transcribe, abandoned: threading.Event) -> Iterator[Transcript]:
        config = self._config(task)
        stretch = _STREAMED if task.streamed else _STRETCH
        whole, language = samples(task.audio, _RATE), task.language
        if not self._detector:
            yield Transcript("", left_out=("voice_detection",))
        for first, end in speech_spans(whole, self._detector or by_loudness):
            for offset, audio in _stretches(whole[first:end], stretch):
                if config.is_multilingual and not task.language:
                    is_short = len(audio) < _ENOUGH_FOR_A_LANGUAGE
                    config.language = f"<|{language}|>" if language and is_short else None
                result = self._pipeline.generate(amplified(audio).tolist(), config)
                start, length = first / _RATE + offset, len(audio) / _RATE
                segments = [_timed(one, one.text, start, length) for one in result.chunks or ()]
                words = [_timed(word, word.word, start, length) for word in result.words or ()]
                language = task.language or result.language.strip("<|>")
                yield Transcript("".join(part.text for part in segments), language, segments, words)

    def _config(self, task: Transcribe) -> Any:
        config = self._pipeline.get_generation_config()
        if task.words and not self._times_words:
            cause = "This export of the model gives no times for words on this device."
            raise InvalidRequest(cause, 'Ask for "segment".', param="timestamp_granularities")
        config.return_timestamps, config.word_timestamps = True, task.words
        known = [name.strip("<|>") for name in config.lang_to_id] or ["en"]
        if task.language not in (None, *known):
            cause = f"This model doesn't know the language {quote(task.language or '')}."
            raise InvalidRequest(cause, did_you_mean("", known), param="language")
        if config.is_multilingual:
            config.task = "translate" if isinstance(task, Translate) else "transcribe"
            config.language = task.language and f"<|{task.language}|>"
        if task.prompt:
            # It would read a marker in the prompt as its token.
            prompt = task.prompt.replace("<|", "< |")
            if (
                len(prompt) > _LONGEST_PROMPT
                or len(self._tokenizer.encode(prompt)) > _PROMPT_TOKENS
            ):
                cause = f"`prompt` is longer than {_PROMPT_TOKENS} tokens."
                raise InvalidRequest(cause, "Shorten it.", param="prompt")
            config.initial_prompt = prompt
        if task.temperature:
            config.do_sample, config.temperature = True, task.temperature
        return config

    def close(self) -> None:
        self._pipeline = None


def _timed(part: Any, text: str, start: float, length: float) -> Segment:
    # One that runs to the end of the audio has no end of its own.
    ends = part.start_ts, length if part.end_ts < 0 else part.end_ts
    first, last = (round(start + min(moment, length), 2) for moment in ends)
    return Segment(first, max(first, last), text)


def _stretches(
    audio: NDArray[np.float32], stretch: int
) -> Iterator[tuple[float, NDArray[np.float32]]]:
    """Each with its start in seconds, cut at the quietest moment near its end."""
    start = 0
    while len(audio) - start > stretch + _SEARCH:
        near = audio[start + stretch : start + stretch + _SEARCH].reshape(-1, _PAUSE)
        end = start + stretch + int(np.abs(near).sum(axis=1).argmin()) * _PAUSE + _PAUSE // 2
        yield start / _RATE, audio[start:end]
        start = end
    yield start / _RATE, audio[start:]
